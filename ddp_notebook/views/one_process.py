"""The text of `check`'s comparison of the ranks with one process: each cause, and its fix."""

from ddp_notebook.records.trials import Cause, OneProcess
from ddp_notebook.views.tables import Part, Table, Verbatim
from ddp_notebook.views.words import count, listed

_LISTED = 5
_STORED = "If step already has such a factor from a variable, take it from dist.get_world_size()."


def parts(found: OneProcess) -> list[Part]:
    if found.obstacle:
        return [f"NOT COMPARED with one process: {found.obstacle}"]
    if len(found.rows) == 1:
        return ["OK: there is only one rank, so it trains as one process does."]
    ranks, gradients = f"{len(found.rows)} ranks", count(len(found.compared), "gradient")
    one = f"one process on their {sum(found.rows):,} rows"
    worst = sorted(found.compared, key=lambda each: -each.error)
    if found.ok:
        headline = (
            f"OK: {ranks} give the same {gradients} as {one}. The largest relative error is "
            f"{worst[0].error:.1e}, in {worst[0].name}, and {worst[0].tolerance:.0e} is allowed."
        )
        return [headline, *_notes(found)]
    failed = [each for each in worst if each.too_large]
    rows = [[d.name, f"{d.error:.1e}", f"{d.tolerance:.0e}"] for d in failed[:_LISTED]]
    return [
        f"DIFFERENT: {ranks} do not train like {one}. {len(failed):,} of {gradients} differ.",
        *(part for cause in found.causes for part in _cause(cause, len(found.rows))),
        Table("The largest differences", [["name", "relative error", "allowed"], *rows]),
        *_notes(found),
    ]


def _notes(found: OneProcess) -> list[str]:
    notes = []
    if found.rows != found.given_rows:
        notes.append(
            f"All {sum(found.given_rows):,} rows did not fit on one device, so the ranks used only "
            f"their first {', '.join(map(str, found.rows))}."
        )
    if found.same_batches:
        notes.append(
            "Every rank gave the same batch, which hides most differences. Give each its own, as "
            "ddp_notebook.loader does."
        )
    if found.numbers and not found.ok:
        notes.append(
            f"One process got {listed(found.numbers)} unchanged. If that is a count of one rank's "
            "data, compute it within step."
        )
    return notes


def _cause(cause: Cause, ranks: int) -> list[Part]:
    times = f"{cause.factor or 1:.3g} times one process's"
    match cause.kind:
        case "sum":
            return [
                "The loss is a sum over this rank's rows, and DDP averages the ranks, so the "
                f"gradients are {times}. Multiply it by the number of ranks. {_STORED}",
                Verbatim("loss = loss * torch.distributed.get_world_size()"),
            ]
        case "scale":
            return [
                f"The gradients are {times}, so the loss has a factor that depends on the number "
                "of ranks or of rows. DDP already averages the ranks: return the plain mean over "
                "this rank's rows."
            ]
        case "unequal_rows" | "unequal_tokens":
            what = "rows" if cause.kind == "unequal_rows" else "tokens"
            shares = ", ".join(f"{share:.1%}" for share in cause.shares)
            example = "len(x)" if what == "rows" else "(labels != -100).sum()"
            shifted = ", which for a causal model leaves out each row's first label"
            return [
                f"The loss is a mean over unequal numbers of {what}. The ranks have {shares} of "
                f"them, and DDP gives each {1 / ranks:.1%}. Weight the loss by n, the count that "
                f"it is divided by on this rank. That is often {example}"
                f"{shifted if what == 'tokens' else ''}. With class weights it is their sum.",
                Verbatim("loss = loss * n / ddp_notebook.mean(n)"),
            ]
        case "batch_norm":
            said = f"BatchNorm ({listed(cause.names, 3)}) uses the statistics of one rank's rows."
            if cause.on_cpu:
                return [
                    f"{said} SyncBatchNorm needs GPUs. On CPU ranks, use GroupNorm or LayerNorm, "
                    "or keep trained statistics by calling eval() on those layers."
                ]
            return [
                f"{said} Convert the model before you wrap it.",
                Verbatim("model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)"),
            ]
        case "negatives":
            return [
                "The loss compares rows with each other, so its negatives come from one rank only. "
                "Gather the embeddings, and any labels, and compute the loss on all of them.",
                Verbatim("embeddings = ddp_notebook.all_gather(embeddings)"),
            ]
        case "gather":
            scaled = f", and they are {times}" if cause.factor else ""
            return [
                "The loss is right, but a gather or all-reduce in the step drops the other ranks' "
                f"gradients or scales them wrongly{scaled}. Use this in its place, with no factor "
                "for the number of ranks.",
                Verbatim("embeddings = ddp_notebook.all_gather(embeddings)"),
            ]
        case "hook":
            return [
                "The mean of the ranks' gradients is right, but DDP's communication hook gives "
                "something else. Have it divide its sum by the number of ranks. One that "
                "compresses, as PowerSGD does, differs by design."
            ]
    return [
        "The loss is not one mean of terms that each depend on one row. It may use a statistic of "
        "the whole batch, as Dice loss does, or add terms that are divided by different counts. "
        "Gather what it is computed from, and compute it on all rows.",
        Verbatim("outputs, targets = map(ddp_notebook.all_gather, (outputs, targets))"),
    ]
