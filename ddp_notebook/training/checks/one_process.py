"""Compares the ranks' gradients with those of one process on their batches joined."""

import contextlib
import functools
import gc
import math
import pickle
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ddp_notebook import limits
from ddp_notebook._compat import dispatch, torch_ddp, torch_nn
from ddp_notebook.records.trials import Cause, Difference, OneProcess
from ddp_notebook.training import generators, model_records
from ddp_notebook.training.checks import batches, causes, gradients, isolation, rank_counts
from ddp_notebook.training.checks.batches import Batches, Entries, NotComparable
from ddp_notebook.training.checks.draws import Draws
from ddp_notebook.training.checks.gradients import Run
from ddp_notebook.training.checks.trial_runs import Trials, stance
from ddp_notebook.views.words import listed

T = TypeVar("T")
Handler = Callable[[dispatch.Operation], Any]
_SAMPLED = 512  # entries of each gradient, to which the causes are fitted
_ANY_SIZE = "Have it take any number of rows, and ask dist.get_world_size() for the ranks."
_COMPRESSED = {"bf16_compress": torch.bfloat16, "fp16_compress": torch.float16}


class _TooLarge(NotComparable):
    """A run has run out of memory."""


@dataclass
class _Observed:
    """A run, and what its forward did."""

    run: Run
    shapes: Counter[causes.Shape]
    communicates: bool
    generators: bytes  # Python's and NumPy's, afterwards


def compare(trials: Trials, batch: Any, variables: dict[str, Any]) -> OneProcess:
    """All ranks must call it, and all get the same result. `variables` are the caller's."""
    try:
        return _Comparison(trials, batch, variables).result()
    except NotComparable as reason:
        return OneProcess(obstacle=str(reason))


class _Comparison:
    """The runs of one comparison. All use one eager copy, and only rank 0 runs the joined batch.

    Beside that copy and its gradients, rank 0 holds one process's gradients.
    """

    def __init__(self, trials: Trials, batch: Any, variables: dict[str, Any]) -> None:
        self._trials, self._batch, self._rank = trials, batch, dist.get_rank(trials.group)
        settings = trials.settings
        if settings.ddp is not None and (keyword := torch_ddp.prevents_bypass(settings.ddp)):
            raise NotComparable(f"DDP's {keyword} needs all ranks. Wrap the model without it.")
        self._ddp = trials.wrapped_copy({"compile": False, **settings.switches, **settings.caps})
        modules = list(self._ddp.module.modules())
        self._places = trials.numbered_places(variables, self._ddp)
        self._script = variables.get("__file__")
        self._states = trials.gathered(generators.states())[0]
        sent = self._agreed(
            "reading the batch",
            lambda: pickle.dumps(batches.entries_of(batch)),
            advice="Give only tensors and plain values.",
            everywhere=True,
        )
        from_transformers = any(type(m).__module__.startswith("transformers.") for m in modules)
        self._batches = Batches(list(map(pickle.loads, sent)), from_transformers=from_transformers)
        hooks = repr(torch_ddp.comm_hooks(self._ddp))
        self._kinds = {kind for name, kind in _COMPRESSED.items() if name in hooks}
        self._one: _Observed | None = None
        self._draws = Draws()
        self._doubts: set[str] = set()

    def result(self) -> OneProcess:
        given = self._batches.given_rows
        self._run(self._batches.given(self._rank), Draws().record)  # a faulty step raises here
        if len(given) == 1:
            return OneProcess(rows=given, given_rows=given)
        self._agreed("the search for parameters", self._refuse_unaveraged, everywhere=True)
        compared = self._differences()
        found: list[Cause] = []
        if _differ(compared):
            layers = self._stop_batch_statistics()
            found += [Cause("batch_norm", names=layers, on_cpu=self._on_cpu)] if layers else []
            if not layers or _differ(self._differences()):
                self._rule_out_false_alarms()
                found.append(self._cause())
        return OneProcess(
            compared,
            tuple(found),
            rows=self._batches.rows,
            given_rows=given,
            same_batches=self._batches.are_equal,
            numbers=tuple(self._batches.numbers()),
        )

    def _refuse_unaveraged(self) -> None:
        """Raise if an optimizer trains a parameter of the step's that no DDP model has."""
        outside = self._trials.outside
        averaged = [each.parameter_ids for each in model_records.live()]
        if not (ids := outside.keys() - frozenset().union(*averaged)):
            return
        optimizers = (o for o in gc.get_objects() if issubclass(type(o), torch.optim.Optimizer))
        holding = [each for each in optimizers if hasattr(each, "param_groups")]
        trained = {id(p) for each in holding for p in model_records.optimized(each)}
        if shapes := [str(list(outside[key].shape)) for key in outside if key in ids & trained]:
            raise NotComparable(
                f"step also trains parameters outside the model, of shape {listed(shapes)}. DDP "
                "does not average their gradients, so each rank learns its own. Make them part of "
                "the model, and wrap that."
            )

    @property
    def _on_cpu(self) -> bool:
        return self._trials.device.type == "cpu"

    def _differences(self) -> tuple[Difference, ...]:
        """Run one process, with fewer rows until it fits, and then the ranks."""
        self._one = None
        while True:
            try:
                self._require_harmless_joining()
                recorded = self._agreed("step, as one process,", self._run_joined)[0]
                break
            except _TooLarge:
                if max(self._batches.rows) == 1:
                    raise NotComparable(
                        "one row from each rank does not fit on one device. Give shorter rows."
                    ) from None
                self._batches = self._batches.halved()
        self._draws = Draws(recorded)
        own = self._run_share()
        states = self._trials.gathered((own.generators, self._one and self._one.generators))
        self._doubts = set().union(*self._trials.gathered(self._draws.unmatched))
        if any(each != states[0][1] for each, _ in states):
            self._doubts.add("Python's or NumPy's generator")
        return self._agreed("the comparison", functools.partial(self._compare, own))[0]

    def _run_joined(self) -> dict[Any, torch.Tensor]:
        draws, reads = Draws(), rank_counts.Reads()
        with reads.watched():
            own = self._run_alone(self._batches.given(0), Draws().record).shapes
        if names := reads.taken_from(len(self._batches.rows), self._script):
            raise NotComparable(
                f"step reads {listed(names)}, which came from the number of ranks, and so would "
                "differ in one process. Call dist.get_world_size() within step instead."
            )
        self._one = self._run_alone(self._batches.joined(), draws.record)
        if self._one.shapes == own:
            raise NotComparable(
                "step does the same work on the joined batch as on rank 0's. Have it take its "
                "data from its second argument."
            )
        return draws.recorded

    def _compare(self, own: _Observed) -> tuple[Difference, ...]:
        assert self._one is not None
        for run, whose in ((self._one.run, "one process's"), (own.run, "the ranks'")):
            if not all(math.isfinite(gradients.norm(each)) for each in run.gradients.values()):
                raise NotComparable(
                    f"{whose} gradients are not finite. Give a batch that has a finite loss on "
                    "every rank."
                )
        return tuple(self._one.run.compare(own.run)[1:])

    def _require_harmless_joining(self) -> None:
        """Measure that a rank's rows give the same gradients as they are in the joined batch."""
        found = self._batches
        if not (found.fills or found.replaced):
            return

        def is_harmless() -> bool:
            draws, rows = Draws(), found.rows[self._rank]
            prepared = self._run_alone(found.prepared(self._rank), draws.record)
            replay = functools.partial(draws.replay, rows=range(rows), total=rows)
            given = self._run_alone(found.given(self._rank), replay)
            if not given.run.loss.isfinite():  # the comparison says so
                return True
            return not _differ(given.run.compare(prepared.run)[1:])

        try:
            if all(self._agreed("step", is_harmless, everywhere=True)):
                return
        except _TooLarge:
            raise
        except NotComparable:
            pass  # the step cannot take the changed batch
        if found.fills:
            raise NotComparable(
                f"the ranks' {listed(found.fills)} differ in length, and more padding changes the "
                "gradients. Pad every rank's batch to one length, as with padding='max_length'."
                + f" Compute {listed(found.replaced)} within step."
                * bool(found.replaced)
            )
        raise NotComparable(
            f"step uses {listed(found.replaced)}, which differs between the ranks and has no rows "
            "to join. Compute it within step."
        )

    def _stop_batch_statistics(self) -> tuple[str, ...]:
        """Have the copy's BatchNorm layers use fixed statistics. Returns those that did not."""
        found = []
        for name, layer in self._ddp.module.named_modules():
            if not isinstance(layer, torch_nn.BATCH_NORMS) or type(layer) is torch.nn.SyncBatchNorm:
                continue
            if layer.training or layer.running_mean is None:
                found.append(torch_nn.plain_name(name) or type(layer).__name__)
                if layer.running_mean is None:
                    layer.running_mean = torch.zeros(layer.num_features, device=self._ddp.device)
                    layer.running_var = torch.ones_like(layer.running_mean)
                # As a hook, since a step may call train().
                layer.register_forward_pre_hook(lambda own, _: setattr(own, "training", False))
        return tuple(found)

    def _rule_out_false_alarms(self) -> None:
        """Raise NotComparable if the difference may come from how the batches were joined."""
        if self._doubts:
            raise NotComparable(
                f"step draws random numbers ({listed(sorted(self._doubts))}) that cannot be "
                "matched to the joined batch's rows. Draw them before the call, into the batch."
            )
        for path, number in self._batches.numbers().items():
            if number in self._batches.given_rows:
                raise NotComparable(
                    f"{path} may count one rank's rows, and so be wrong for the joined batch. "
                    "Take it out of the batch, and compute it within step."
                )

        def is_steady() -> bool:
            assert self._one is not None
            entries = self._batches.joined(reverse=not self._draws.recorded)
            again = self._run_alone(entries, Draws().record)
            return not _differ(self._one.run.compare(again.run)[1:])

        with contextlib.suppress(_TooLarge):
            if not self._agreed("step, as one process,", is_steady)[0]:
                raise NotComparable(
                    "one process gets other gradients when it runs again, with the rows in another "
                    "order. Put the batch's samples along its first dimension, and have step use "
                    "no generator or counter of its own."
                )

    def _cause(self) -> Cause:
        floors = self._trials.gathered(self._one and _scales(self._one.run))[0]
        averaged = _measured(self._run_share(), floors).sample
        with isolation.without_ddp(self._ddp):
            ranks = self._trials.gathered(_measured(self._run_share(), floors))
        cause = None
        if self._one:
            one, tolerance = _measured(self._one, floors), self._one.run.tolerance
            cause = causes.find(one, ranks, averaged, self._batches.rows, tolerance)
        found: Cause = self._trials.gathered(cause)[0]
        return found

    def _run_share(self) -> _Observed:
        """This rank's rows, beside the other ranks."""
        rows, start = self._batches.rows, sum(self._batches.rows[: self._rank])
        own = range(start, start + rows[self._rank])
        replay = functools.partial(self._draws.replay, rows=own, total=sum(rows))
        return self._run(self._batches.given(self._rank), replay)

    def _run_alone(self, entries: Entries, handler: Handler) -> _Observed:
        def alone(operation: dispatch.Operation) -> Any:
            isolation.refuse_peers(operation)
            return handler(operation)

        with isolation.without_ddp(self._ddp), isolation.as_one_process(self._places):
            return self._run(entries, alone)

    def _run(self, entries: Entries, handler: Handler) -> _Observed:
        ddp, forward = self._ddp, _Forward(handler)
        batch = batches.rebuilt(self._batch, entries)
        self._trials.reseed()
        generators.set_states(self._states)  # those on the CPU are rank 0's on every rank
        try:
            with (
                isolation.modules_kept(ddp.module),
                stance(False),
                gradients.autocast_types(ddp) as kinds,
                dispatch.Intercepted(forward.run),
            ):
                loss = self._trials.run(ddp, batch, before_backward=forward.end)
            run = Run.of(ddp, loss, kinds | self._kinds)
        finally:
            ddp.zero_grad()
            self._trials.release_buckets(ddp)
        after = {name: v for name, v in generators.states().items() if name != "torch"}
        return _Observed(run, forward.shapes, forward.communicates, pickle.dumps(after))

    def _agreed(
        self, what: str, work: Callable[[], T], *, advice: str = _ANY_SIZE, everywhere: bool = False
    ) -> list[T]:
        """Do some work on rank 0, or on each rank. If it fails, all raise NotComparable."""
        result: Any = None
        try:
            if everywhere or self._rank == 0:
                result = work()
        except NotComparable as reason:
            result = NotComparable(*reason.args)
        except Exception as error:  # the user's code may raise anything
            text = f"{what} raised {type(error).__name__} on rank {self._rank}: {error!s:.300}"
            text += f"\n{advice}"
            result = _TooLarge(text) if limits.is_out_of_memory(error) else NotComparable(text)
        results = self._trials.gathered(result)
        for each in results:
            if isinstance(each, NotComparable):
                raise type(each)(*each.args)
        return results


class _Forward:
    """Runs operators through a handler, and notes what they do until the forward has ended."""

    def __init__(self, handler: Handler) -> None:
        self._handler, self._ended = handler, False
        self.shapes = Counter[causes.Shape]()
        self.communicates = False

    def end(self) -> None:
        self._ended = True

    def run(self, operation: dispatch.Operation) -> Any:
        result = self._handler(operation)
        if self._ended:
            return result
        if not operation.is_collective:
            tensors = filter(torch.is_tensor, torch_nn.tree_leaves(result))
            self.shapes.update(tuple(each.shape) for each in tensors if not each.is_nested)
        elif "broadcast" not in operation.name:
            self.communicates = True
        return result


def _differ(compared: Any) -> bool:
    return any(each.too_large for each in compared)


def _scales(run: Run) -> dict[str, float]:
    """The size of a typical entry of each gradient."""
    return {
        name: (gradients.norm(run.gradients[name]) + floor) / run.gradients[name].numel() ** 0.5
        for name, floor in run.floors().items()
        if floor
    }


def _measured(observed: _Observed, scales: dict[str, float]) -> causes.Measured:
    """A run with a sample of its gradients, in which a small one counts as much as a large one."""
    parts = [torch.zeros(1, dtype=torch.float64, device="cpu")]
    for name, scale in scales.items():
        flat = observed.run.gradients[name].reshape(-1)
        stride = len(flat) // _SAMPLED | 1  # odd, so that it seldom keeps to one column
        parts.append(flat[::stride].cpu().real.double() / scale)
    loss = float(observed.run.loss)
    return causes.Measured(loss, torch.cat(parts), set(observed.shapes), observed.communicates)
