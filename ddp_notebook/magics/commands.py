"""Every magic and subcommand: its flags, its help, and the calls to `Cluster` that it makes."""

import ast
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

import ddp_notebook as dn  # its names load on first use, so `%load_ext` is instant
from ddp_notebook.cluster import magic_api
from ddp_notebook.cluster.keyboard import raised_interrupts
from ddp_notebook.config import settings as config
from ddp_notebook.config.settings import chosen_ranks, without_own_names
from ddp_notebook.export.recording import with_push
from ddp_notebook.magics import flags
from ddp_notebook.magics.auto import AutoMode
from ddp_notebook.magics.flags import Flag, command
from ddp_notebook.magics.pulling import PullTargets
from ddp_notebook.records.errors import NOT_RUNNING, ArgumentError
from ddp_notebook.records.journal import Journal, Step
from ddp_notebook.views.frontend import prompt_number, show
from ddp_notebook.views.words import ranks_text, unknown_name

_NAMES: dict[str, Any] = {"action": flags.Names, "default": []}
_PAIRS: dict[str, Any] = {"type": flags.assignment, "action": "append", "default": []}
_NAME_LIST: dict[str, Any] = {"dest": "names", **_NAMES}
_START = (
    Flag("-n N", "How many ranks. Default: one for each GPU, else 2 on the CPU.", type=int),
    Flag("--gpus 0,2", "Which GPUs, counted within the visible ones."),
    Flag("--device TYPE", "Default: the accelerator that is present.", ("cpu", "cuda", "xpu")),
    Flag("--backend NAME", "Default: torch's for the device.", ("gloo", "nccl", "xccl")),
    Flag("--nccl-errors recover|crash|block", "Default: recover.", config.NCCL_MODES),
    Flag("--collective-timeout S", "The process groups' timeout, in seconds.", type=float),
    Flag("--env K=V", "Set a variable on the ranks. It can be repeated.", **_PAIRS),
    Flag("--hosts a:2,b:2", "Run on these hosts, over SSH. The numbers are optional."),
    Flag("--launcher ssh|slurm|mpi", "What starts the ranks on other hosts.", config.LAUNCHERS),
    Flag("--launcher-option K=V", "For ssh, sbatch or mpiexec.", dest="launcher_options", **_PAIRS),
    Flag("--python PATH", "The hosts' interpreter. Default: the notebook's path."),
    Flag("--keep DURATION", "Outlive the kernel, until idle for this long: 90s, 30m or 12h."),
    Flag("--name NAME", "What %ddp attach calls kept ranks. Default: run1, run2 and so on."),
)
_NOW = Flag("--now", "Do it between two optimizer steps of the cell in the background.")


class Commands:
    """The magics' implementations. Each method gets its flags as keywords."""

    def __init__(self, shell: InteractiveShell, auto: AutoMode, journal: Journal) -> None:
        self._shell, self._auto, self._keeper = shell, auto, magic_api.JournalKeeper(journal)
        self._pulls = PullTargets(shell.user_ns)

    @command("%ddp start", *_START)
    def start(self, **settings: Any) -> None:
        """Start the ranks. If running ranks fit the flags, keep them."""
        before = magic_api.running()
        if dn.start(**settings) is before:
            print(f"Keeping the running ranks: {before.plan.headline}.")

    @command("%ddp status")
    def status(self) -> None:
        """List the ranks and their memory, and say how the last cell ended. So does a bare %ddp."""
        if cluster := magic_api.running():
            show(cluster.status())
        else:
            print(NOT_RUNNING, *(magic_api.kept_elsewhere() or magic_api.last_ended()), sep="\n")

    @command(
        "%ddp attach",
        Flag("NAME", "Default: the only ones that are kept.", dest="name", nargs="?"),
        Flag("--force", "Take them from another kernel."),
    )
    def attach(self, name: str | None, force: bool) -> None:
        """Join ranks that were started with --keep, with their variables and their running cell."""
        dn.attach(name, force=force)
        self._keeper.follow()

    @command("%ddp wait")
    def wait(self) -> None:
        """Show the running or the last %%ddp cell here, and end as it does."""
        magic_api.wait()

    @command("%ddp interrupt")
    def interrupt(self) -> None:
        """Stop the cell that runs in the background, as Interrupt would."""
        dn.current().interrupt()

    @command("%ddp stop")
    def stop(self) -> None:
        """End the ranks. Their variables are lost."""
        self._keeper.follow()
        if cluster := magic_api.running():
            cluster.stop()
            print("Stopped the ranks.")
        elif others := magic_api.kept_elsewhere():
            print("Nothing was stopped, since this kernel has no ranks.", *others, sep="\n")
        else:
            print("No ranks are running.")

    @command("%ddp restart", *_START, Flag("--ranks R", "Replace only these ranks."))
    def restart(self, ranks: str | None, **settings: Any) -> None:
        """Start afresh. Flags that are left out keep their values."""
        if magic_api.running() or ranks is not None:
            dn.current().restart(ranks=ranks, **settings)
        else:
            dn.start(**settings)

    @command("%ddp doctor")
    def doctor(self) -> None:
        """Check the setup, time an all-reduce and try a recovery, for a bug report."""
        show(magic_api.diagnosis())

    @command("%ddp push", Flag("NAME", "A variable.", "notebook", nargs="+", **_NAME_LIST), _NOW)
    def push(self, names: list[str], now: bool) -> None:
        """Copy the notebook's variables to the ranks: all of them, or on an error none."""
        values, cluster = self._values(names), magic_api.started()
        step = with_push(Step(""), without_own_names(values, cluster.world_size))
        with self._keeper.recording(step, "%ddp push --now" * now):
            magic_api.push_and_say(values, now=now)

    @command(
        "%ddp pull",
        Flag("NAME", "A variable, a path, or NAME=PATH.", "ranks", nargs="+", **_NAME_LIST),
        Flag("--rank R", "Where from. Default: 0.", type=int, default=0),
        _NOW,
    )
    def pull(self, names: list[str], rank: int, now: bool = False) -> None:
        """Copy a rank's variables to the notebook, on the CPU and without wrappers.

        A path goes under its last part: trainer.state.log_history becomes log_history.
        To choose the name, write history=trainer.state.log_history.
        """
        paths = self._pulls.choose(names)
        self._pulls.assign(paths, dn.current().pull_many(list(paths.values()), rank=rank, now=now))

    @command(
        "%ddp sync",
        Flag("NAME", "A variable, or a path such as run.ema.", "ranks", nargs="*", **_NAME_LIST),
        Flag("--from R", "The rank to copy from. Default: 0.", dest="source", type=int),
    )
    def sync(self, names: list[str], source: int | None) -> None:
        """Make variables on all ranks what they are on one.

        With no names: every DDP model, with its optimizers, schedulers and scalers.
        A rank that has replaced a dead one then also gets every variable that it lacks.
        """
        cluster = dn.current()
        step = Step("", command=" ".join(["%ddp sync", *names]))
        with self._keeper.recording(step, advised=True):
            cluster.sync(*names, source=source)

    @command(
        "%ddp splits", Flag("NAME", "Default: the last compiled.", "ranks", dest="name", nargs="?")
    )
    def splits(self, name: str | None) -> None:
        """Show DDPOptimizer's graph splits of a model, beside DDP's buckets."""
        show(report := dn.current().splits(name))
        magic_api.offer_apply(report)

    @command("%ddp memory")
    def memory(self) -> None:
        """Show what holds each rank's memory."""
        show(dn.current().memory())

    @command("%ddp logs", Flag("--rank R", "Show more, of this rank only.", type=int))
    def logs(self, rank: int | None) -> None:
        """Show all that the ranks have printed, and ddp_notebook's own log."""
        show(_Verbatim(dn.current().logs(rank)))  # Jupyter's server drops a stream this large

    @command("%ddp debug", Flag("--rank R", "Default: the first that raised.", type=int))
    def debug(self, rank: int | None) -> None:
        """Open pdb on the last cell's error."""
        dn.current().debug(rank)

    @command("%ddp auto", Flag("on|off", "", ("on", "off"), dest="state", choices=["on", "off"]))
    def auto(self, state: str) -> None:
        """Run plain cells as %%ddp cells. One that begins with %%local stays here."""
        self._auto.switch(state == "on")
        if self._auto.on:
            print("Plain cells now run on the ranks. Begin one with %%local to keep it here.")
        else:
            print("Plain cells now run in the notebook.")

    @command(
        "%ddp export",
        Flag("FILE.py", "", dest="file"),
        Flag("--notebook FILE.ipynb", "Take the cells from there. Default: this notebook's file."),
        Flag("--args a,b", "Make these variables the script's flags.", "ranks", **_NAMES),
        Flag("--force", "Overwrite the script."),
    )
    def export(self, file: str, notebook: str | None, args: list[str], force: bool) -> None:
        """Write the cells that run on the ranks as a script for torchrun."""
        from ddp_notebook.magics.exporting import export

        self._keeper.refresh()
        journal, plan, changed = (
            self._keeper.journal,
            self._keeper.plan,
            magic_api.changed_variables(),
        )
        args = config.variable_names(args)
        export(self._shell, journal, plan, file, notebook, changed, force=force, args=args)

    @command(
        "%ddp help", Flag("COMMAND", "A subcommand, or %%ddp.", "commands", dest="name", nargs="?")
    )
    def help(self, name: str | None) -> None:
        """List the magics, or explain one. So do --help and -h."""
        if name:
            found = flags.COMMANDS.get(name) or flags.COMMANDS.get(f"%%{name.lstrip('%')}")
            print((found or flags.subcommand(name)).format_help(), end="")
        else:
            print(f"{flags.overview()}\n\nFor the flags: %ddp help start, %ddp help %%ddp.")

    @command(
        "%%ddp",
        Flag("--ranks 0,2-3", "Run on these ranks only."),
        Flag("--rank0-first", "Run on rank 0, and if it succeeds, on the rest. For downloads."),
        Flag("--local", "Run in the notebook too, which suits imports and definitions."),
        Flag("--push a,b", "First copy these variables from the notebook.", "notebook", **_NAMES),
        Flag("--wrap NAME", "Then replace this module with wrap(NAME).", "ranks", **_NAMES),
        Flag("--pull a,b", "After the cell, copy these from the first rank.", "ranks", **_NAMES),
        Flag("--timeout S", "Stop after S seconds, and show each rank's stack.", type=float),
        Flag("--profile", "Time the training steps, and show how communication overlaps."),
        Flag(
            "--finite", "Stop before a NaN or infinite gradient is applied, and say where it began."
        ),
        Flag(
            "--retries N", "Run it again after a death or a transient error.", type=int, default=0
        ),
        Flag("--background", "Return at once. The output goes on under this cell."),
        _NOW,
    )
    def cell(
        self,
        code: str,
        ranks: str | None,
        rank0_first: bool,
        local: bool,
        push: list[str],
        wrap: list[str],
        pull: list[str],
        timeout: float | None,
        profile: bool,
        finite: bool,
        retries: int,
        background: bool,
        now: bool,
    ) -> None:
        """Run this cell on the ranks, starting them if need be.

        Every rank has rank, local_rank, world_size, device, torch, dist and ddp_notebook defined.
        ddp_notebook has wrap, unwrap, loader, log, save, load, check and tune for training.
        """
        __tracebackhide__ = True
        # A typo should not cost a start.
        if ranks is not None and 0 not in config.numbers(ranks, "--ranks") and rank0_first:
            raise ArgumentError(f"--rank0-first needs rank 0, and --ranks {ranks} leaves it out.")
        config.seconds(timeout, "--timeout")
        config.refuse_with_now(now, background=background, profile=profile, retries=retries)
        config.retry_count(retries)
        if background and pull:
            raise ArgumentError(
                "--pull needs the cell's end, which --background does not wait for. Put this in "
                f"the next cell instead: %ddp pull {' '.join(pull)}"
            )
        self._pulls.choose(pull)
        values, cluster = self._values(push), magic_api.started()
        chosen = chosen_ranks(ranks, cluster.world_size)
        if wrap and len(chosen) < cluster.world_size:
            raise ArgumentError(
                f"--wrap needs every rank, and --ranks has only {ranks_text(chosen)}. "
                "Wrap in a cell of its own."
            )
        pushed = without_own_names(values, cluster.world_size)
        some = None if ranks is None else tuple(chosen)
        step = with_push(Step("", code, some, rank0_first, wrapped=tuple(wrap)), pushed)
        first_line = 1 if code == self._auto.taken else 2
        how: dict[str, Any] = {"rank0_first": rank0_first, "profile": profile, "timeout": timeout}
        how |= {"finite": finite, "background": background, "first_line": first_line}
        how |= {"retries": retries}
        with magic_api.turn(now=now):  # one pause for all of it
            with self._keeper.recording(step, "%%ddp --now" * now):
                if values:
                    cluster.push(values, ranks=chosen)
                if wrap:
                    cluster.wrap(*wrap)
                cluster.run(code, ranks=chosen, **how)
            if local:
                self.local(code)
            if pull:
                self.pull(pull, chosen[0])

    @command("%%local")
    def local(self, code: str) -> None:
        """Run this cell in the notebook, even after %ddp auto on."""
        __tracebackhide__ = True
        # Unlike a nested `run_cell`, this fails the magic's own cell, and shows the error once.
        shell = self._shell
        source = "\n" + shell.transform_cell(code)
        filename = shell.compile.cache(source, prompt_number() or 0, raw_code=source)
        # One by one, as IPython does on the ranks, so that both get the same bytecode.
        for statement in ast.parse(source, filename).body:
            compiled = shell.compile(ast.Module([statement], []), filename, "exec")  # type: ignore[arg-type]
            with raised_interrupts():
                exec(compiled, shell.user_global_ns, shell.user_ns)

    def _values(self, names: list[str]) -> dict[str, Any]:
        variables = self._shell.user_ns
        for name in names:
            if name not in variables:
                raise ArgumentError(f"In the notebook, {unknown_name(name, variables)}")
        return {name: variables[name] for name in names}


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)
