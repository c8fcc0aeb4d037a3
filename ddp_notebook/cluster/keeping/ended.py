"""Shows in a notebook what ranks that have ended have left."""

from ddp_notebook.cluster.keeping.kept import ClusterFolder
from ddp_notebook.records.errors import ClusterError


def refuse_if_ended(folder: ClusterFolder) -> None:
    """If the ranks have ended, show their last report, output and metrics, and then raise."""
    if not (folder.has_ended and (report := folder.report)):
        return
    from ddp_notebook.views.chart.live_chart import LiveChart, Place
    from ddp_notebook.views.output.areas import RunningArea

    area = RunningArea()
    area.say("\n\n".join([folder.summary(), *report.sections(with_metrics=False)]))
    LiveChart(lambda: report.metrics, area, Place()).finish()
    why = ", since they had been idle for as long as --keep allows" * report.expired
    raise ClusterError(
        f"The ranks of {folder.name} have ended{why}. Their variables are gone. The above, with "
        f"more of the output, is in {folder.home.report}. Start new ranks with %ddp start."
    )
