"""``%ddp`` and ``%%ddp``."""

from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class

from ddp_notebook.magics import arguments
from ddp_notebook.records.errors import ArgumentError


@magics_class
class DDPMagics(Magics):
    """Distributed PyTorch from a notebook."""

    @line_magic("ddp")  # type: ignore[arg-type]
    def manage(self, line: str) -> None:
        """Manage the ranks that `%%ddp` cells run on.

        %ddp start [-n N] [--gpus 0,2] [--device TYPE] [--backend NAME]
                   [--nccl-errors recover|crash|block] [--collective-timeout S] [--env K=V]...
            Start one rank for each visible GPU, or else two on the CPU.

        %ddp status
            List the ranks. So does a bare %ddp.

        %ddp stop
            End the ranks.

        %ddp restart [--ranks R] [start's flags]
            Start afresh. Flags that are left out keep their values. With --ranks,
            replace only those ranks, and leave the others their variables.

        %ddp push NAME...
            Copy the notebook's variables to the ranks.

        %ddp pull NAME... [--rank R]
            Copy a rank's variables to the notebook. The default is rank 0.

        %ddp sync [NAME...] [--from R]
            Make variables on all ranks what they are on one. With no names: every
            DDP model, with its optimizers, schedulers and gradient scalers.

        %ddp splits [NAME]
            Show DDPOptimizer's graph splits beside DDP's buckets.

        %ddp logs [--rank R]
            Show what the ranks have printed, with what cells left out.
        """
        command, keywords = arguments.parse_line(line)
        self._delegate(command, keywords)

    @cell_magic("ddp")  # type: ignore[arg-type]
    def run(self, line: str, cell: str) -> None:
        """Run this cell on the ranks, starting them if need be.

        %%ddp [--ranks 0,2-3] [--local] [--timeout S]

        --ranks    Run on these ranks only.
        --local    Run in the notebook too, which suits imports and definitions.
        --timeout  Stop the cell after S seconds, and show each rank's stack.

        Every rank has rank, local_rank, world_size, device, torch and dist defined.
        """
        __tracebackhide__ = True
        keywords = arguments.CELL.parse(arguments.split(line))
        self._delegate("cell", {"code": cell, **keywords})

    def _delegate(self, command: str, keywords: dict[str, Any]) -> None:
        __tracebackhide__ = True
        from ddp_notebook.magics import commands  # only now, so that loading is instant

        try:
            getattr(commands, command)(self.shell, **keywords)
        except ArgumentError as error:
            raise UsageError(str(error)) from None
