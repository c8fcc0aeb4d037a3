"""Recognises DDP's usual errors, and gives the cause and the fix of each."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from ddp_notebook.diagnosis import early_exits, out_of_memory, precision
from ddp_notebook.records.jobs import Failure, NonFinite
from ddp_notebook.records.verdicts import Evidence
from ddp_notebook.views.words import alike, listed, ranks_text

_BY_MESSAGE = {
    r"DDP expects same model|appears not to match (sizes|strides)": (
        "The ranks built different models. DDP needs the same parameters, in the same order and "
        "shapes, on every rank: look for a size or a layer that depends on rank or on its data."
    ),
    r"Expected all tensors to be on the same device|not on the expected device"
    r"|Input type .* and weight type .* should be the same|FakeTensor Device Propagation": (
        "A tensor is on the wrong device. Each rank has its own, in the variable `device`: move "
        "inputs with x.to(device), and make new tensors with device=device."
    ),
    r"Could not resolve the process group registered": (
        "A DTensor or a device mesh holds a group that this rank cannot use now. In an item of "
        "Cluster.map, which runs on one rank alone, make it within the function."
    ),
    r"First bucket should be smaller": (
        "Stock DDPOptimizer cannot take a bucket_cap_mb under 1. Use 1 or more, or "
        "ddp_notebook.wrap(model, bucket_cap_mb=...), which takes any."
    ),
    r"'(float|int|bool)' object has no attribute 'meta'|_InferenceMode"
    r"|output spec mismatch|TreeSpec[\s\S]*%submod_": (
        "Stock DDPOptimizer has cut the graph where a float, a size or inference_mode crosses the "
        "cut, and cannot compile that. Use ddp_notebook.wrap(model), which cuts only where it may."
    ),
    r"set_runtime_stats_and_log": (
        "fullgraph=True cannot trace DDP's own forward. Use "
        "ddp_notebook.wrap(model, compile={'fullgraph': True}), which compiles inside DDP."
    ),
    r"expect_autograd_hooks_": (
        "With static_graph=True, the first step must not be under no_sync(). Wrap again, and run "
        "one ordinary step first."
    ),
    r"The batch received was empty|No columns in the dataset match the model's forward": (
        "Trainer keeps the columns that the model's forward names, and a DDP wrapper names none. "
        "It applies DDP itself, so if you wrapped the model, give it ddp_notebook.unwrap(model)."
    ),
    precision.ERRORS: precision.AFTER_A_COMPILE,
    r"out of shared memory|unable to (write to file|allocate shared memory).*/torch_": (
        "/dev/shm is full, and a DataLoader's workers pass their batches through it. Make the "
        "loader with num_workers=0, or with smaller batches and prefetch_factor=1."
    ),
    r"device-side assert|illegal memory access": (
        "A GPU reports such an error at some later line. The usual cause is an index or a class "
        "label that is out of range. To see the line, start with --env CUDA_LAUNCH_BLOCKING=1."
    ),
}

_EVEN_BATCHES = (
    "Give all as many batches, as ddp_notebook.loader does. Or train under `with model.join():`, "
    "and then run the %ddp sync line that it prints, since join leaves optimizers unequal."
)
_FORWARD_IS_COLLECTIVE = {
    "buffers": "DDP broadcasts a model's buffers, such as BatchNorm's, in forward",
    "buckets": "DDP's second forward is a collective",
}
_AS_OFTEN = (
    "as many times, so not under --ranks, nor in an if or a loop that differs between ranks. A "
    "rank with nothing to add"
)
_BY_STAGE = {
    "backward": f"Every rank must run backward as many times. {_EVEN_BATCHES}",
    "constructor": "Wrapping a model in DDP is a collective, so every rank must do it. To give one "
    "rank a model that the others have trained, use %ddp sync instead of building it again.",
    "stream": "The ranks agree on a stream's end before each batch, so all must take as many. To "
    "read it on one rank alone, make the loader with pad=False.",
    "gather": "Every rank must call the loader's gather, and all get the results. Take it out of "
    "the if, or leave out --ranks.",
    "mean": f"Every rank must call ddp_notebook.mean {_AS_OFTEN} gives weight=0.",
    "all_gather": f"Every rank must call ddp_notebook.all_gather {_AS_OFTEN} gives no rows.",
    "checkpoint": "Every rank must call save and load, since each has a part. Take the call out of "
    "the if, or leave out --ranks.",
}
GOOD_WEIGHTS = (
    "To get good weights back, build the model and its optimizer again, or load both from a "
    "checkpoint with ddp_notebook.load."
)
_NAME_ERROR = re.compile(r"name '(\w+)' is not defined")


def of(evidence: Evidence, kind: str, notebook_names: Collection[str]) -> tuple[str, ...]:
    found = []
    for rank, failure in evidence.failures.items():
        missing = _NAME_ERROR.match(failure.message) if failure.type == "NameError" else None
        if missing and (new := evidence.unsynced) and rank in new.ranks and missing[1] in new.names:
            found.append(
                f"Rank {rank} is a new process, and has not been sent your variables yet. "
                f"Run: %ddp sync --from {new.source}"
                if new.source is not None
                else f"%ddp sync could not copy {missing[1]} to rank {rank}, a new process. "
                f"Make it again there, in a cell that begins: %%ddp --ranks {rank}"
            )
        elif missing:
            found += _only_in_notebook([missing[1], *failure.missing], notebook_names)
        found += _for_failure(failure)
    if kind == "deadlock" and 0 < len(evidence.failed_backwards) < len(evidence.ranks):
        for error, ranks in alike(evidence.failed_backwards).items():
            found.append(f"It began on {ranks_text(ranks)}. {caught_in_backward(error)}")
    elif kind == "deadlock":
        if early := early_exits.find(evidence):
            found.append(early.hint)
        for blockage in evidence.blockages:
            if early and blockage.rank not in early.unexplained:
                continue
            stage = blockage.operation.stage or (blockage.wait.stage if blockage.wait else "")
            training = blockage.rank in evidence.trained and evidence.chosen == evidence.ranks
            found += _for_stage(stage, training=training)
        if evidence.out_of_turn:
            found.append(
                "Under --rank0-first the ranks take turns, so put collectives in another cell."
            )
    if evidence.steered_at is not None and kind in ("raised", "deadlock"):
        found.append(
            f"A --now cell may have changed the run, last after step {evidence.steered_at:,}."
        )
    for rank in evidence.deaths:
        if "op.preamble.length" in evidence.output.get(rank, ""):
            found.append("Gloo ends a rank that is sent more than it expects. Compare the shapes.")
    if kind == "nonfinite":
        found.append(
            _for_nonfinite([f.nonfinite for f in evidence.failures.values() if f.nonfinite])
        )
    found += out_of_memory.hints(evidence)
    return tuple(dict.fromkeys(found))


def _for_nonfinite(found: Sequence[NonFinite]) -> str:
    if spoiled := [each for each in found if each.spoiled]:
        if all(each.by_an_update for each in spoiled):
            return (
                "Its gradients were finite, so check the learning rate, and in float16 the "
                f"optimizer's eps. {GOOD_WEIGHTS}"
            )
        return (
            f"The weights or their state were already bad, so no batch of this cell is the cause. "
            f"{GOOD_WEIGHTS} Then run this cell with --finite again."
        )
    from_one = all(each.counted_by == "optimizer" for each in found)
    counted = ", which is counted from 1" if from_one else ""
    return (
        f"No weight or optimizer state has taken that step{counted}. %ddp debug opens on its batch."
    )


def wrap_again(changes: Mapping[str, str]) -> str:
    """The hint for parameters that have changed since their model was wrapped."""
    by_change = alike(changes)
    what = ", and ".join(
        f"{listed(names)} {'was' if len(names) == 1 else 'were'} {change}"
        for change, names in by_change.items()
    )
    new = " Give the optimizer any new ones." if {"added", "replaced"} & set(by_change) else ""
    return (
        f"{what} after the model was wrapped. DDP knows the parameters only as they were then, so "
        f"wrap the model again, on every rank.{new}"
    )


def without_gradient(names: Sequence[str], changes: Mapping[str, str], when: str) -> list[str]:
    """The hints for parameters whose gradients DDP waited for and never got."""
    unused = [name for name in names if name not in changes]
    found = [wrap_again(changes)] if len(unused) < len(names) or (changes and not names) else []
    if unused or not found:
        found.append(
            f"{listed(unused) or 'Some parameters'} got no gradient in {when}, so DDP could not "
            "finish it. Use them in the loss, or wrap again: with find_unused_parameters=True, or "
            "after freezing them with requires_grad_(False)."
        )
    return found


def caught_in_backward(error: str) -> str:
    """The hint for a backward that an error of this class ended, in a cell that went on."""
    if error == "OutOfMemoryError":
        return out_of_memory.CAUGHT_IN_BACKWARD
    return (
        f"A backward raised {error}, and your code caught it. That left DDP's all-reduces half "
        "done, so the ranks cannot go on together. Take the try out, to see that error."
    )


def awaited_parameters(failure: Failure) -> list[str]:
    """The parameters that DDP's error says got no gradient."""
    return _named(failure, r"indices which did not receive grad for rank \d+: ([\d ]+)")


def _only_in_notebook(missing: Sequence[str], notebook_names: Collection[str]) -> Iterator[str]:
    if names := [name for name in dict.fromkeys(missing) if name in notebook_names]:
        verb, them = ("exists", "it") if len(names) == 1 else ("exist", "them")
        yield (
            f"{', '.join(map(repr, names))} {verb} only in the notebook. "
            f"Send {them} with %ddp push {' '.join(names)}"
        )


def _for_stage(stage: str, *, training: bool) -> Iterator[str]:
    if stage in _BY_STAGE:
        yield _BY_STAGE[stage]
    elif why := _FORWARD_IS_COLLECTIVE.get(stage):
        yield f"{why}, so every rank must call it as many times. " + (
            f"{_EVEN_BATCHES} Only a call that does not train may go to model.module instead."
            if training
            else "To evaluate on one rank, call ddp_notebook.unwrap(model)(x)."
        )


def _for_failure(failure: Failure) -> Iterator[str]:
    message = f"{failure.message}\n{failure.from_compiler}"
    yield from (hint for pattern, hint in _BY_MESSAGE.items() if re.search(pattern, message))

    unfinished = "Expected to have finished reduction" in message
    if failure.backward_error and (unfinished or "ready only once" in message):
        yield caught_in_backward(failure.backward_error)
        return
    if unfinished:
        names = awaited_parameters(failure)
        yield from without_gradient(names, dict(failure.changes), "the step before")
    if "mark a variable ready only once" in message:
        names = _named(failure, r"Parameter at index (\d+)")
        yield (
            f"{listed(names) or 'A parameter'} got a gradient twice in one step. The usual causes "
            "are reentrant checkpointing (pass use_reentrant=False), a second backward, and using "
            "a parameter outside forward. If every step is alike, static_graph=True also works."
        )
    if failure.hidden_attribute:
        name = failure.hidden_attribute
        yield f"The DDP wrapper hides your model's {name!r}. Use ddp_notebook.unwrap(model).{name}."


def _named(failure: Failure, pattern: str) -> list[str]:
    """The parameters whose reducer indices the message gives."""
    match = re.search(pattern, failure.message)
    indices = [int(index) for index in match[1].split()] if match else []
    return [failure.parameters[i] for i in indices if i < len(failure.parameters)]
