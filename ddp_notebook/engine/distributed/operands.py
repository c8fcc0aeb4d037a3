"""Compares the tensors that two ranks give an operation, and words a mismatch."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ddp_notebook.engine.distributed.claims import BACKWARD, HOOKED, Claim, Shapes

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_another_call(own: Claim, first: Claim | None) -> bool:
    """Whether a peer's claim is for something else than the same call with other shapes."""
    if first is None:
        return False
    if first.kind != own.kind or own.kind == BACKWARD or {own.during, first.during} == {HOOKED, ""}:
        return True
    return not (own.by_user and first.by_user) and not all_agree(own.shapes, first.shapes)


def are_plain(tensors: Any) -> bool:
    if not isinstance(tensors, list | tuple) or not tensors:
        return False
    return all(type(each) in _PLAIN and not each.is_meta for each in tensors)


def shapes_of(tensors: Sequence[torch.Tensor]) -> Shapes:
    return [(str(each.dtype).removeprefix("torch."), tuple(each.shape)) for each in tensors]


def elements(shapes: Shapes) -> list[tuple[str, int]]:
    return [(dtype, math.prod(sizes)) for dtype, sizes in shapes]


def texts(shapes: Shapes) -> list[str]:
    return [f"{dtype}{list(sizes)}" for dtype, sizes in shapes]


def parts(
    kind: str, tensors: Sequence[Any], members: Sequence[int], rank: int
) -> Iterator[tuple[str, Shapes]]:
    """What must be the same on all ranks or, for an all-to-all, on each pair. Each has a name."""
    if not are_plain(tensors):
        return
    shapes = shapes_of(tensors)
    if kind != "all_to_all":
        yield kind, shapes
        return
    outputs, inputs = shapes[: len(members)], shapes[len(members) :]
    for peer, received, sent in zip(members, outputs, inputs, strict=True):
        if peer != rank:
            upwards_first = [sent, received] if rank < peer else [received, sent]
            yield f"{kind} {min(rank, peer)} {max(rank, peer)}", upwards_first


def functional_part(kind: str, inputs: Sequence[torch.Tensor], size: int) -> Shapes:
    """As `parts`, from a functional collective's inputs. Only their sizes must agree."""
    share = size if kind == "reduce_scatter" else 1
    flat = [(dtype, (count // share,)) for dtype, count in elements(shapes_of(inputs))]
    return () if kind == "all_to_all" else flat


def all_agree(ours: Shapes, theirs: Shapes) -> bool:
    """Whether two collectives' tensors agree, as far as they are known."""
    return not (ours and theirs) or (len(ours) == len(theirs) and all(map(_agree, ours, theirs)))


def _agree(ours: tuple[str, Sequence[int]], theirs: tuple[str, Sequence[int]]) -> bool:
    """Whether two tensors have the same dtype and shape. A flat buffer fits any shape."""
    if ours[0] != theirs[0] or math.prod(ours[1]) != math.prod(theirs[1]):
        return False
    first, second = ([size for size in sizes if size != 1] for _, sizes in (ours, theirs))
    return first == second or 0 in first or min(len(first), len(second)) < 2


def mismatch_text(call: str, kind: str, given: dict[int, Shapes]) -> str:
    (low, first), (high, second) = sorted((r, texts(each)) for r, each in given.items())
    if kind == "all_to_all":
        return (
            f"In {call}, rank {low} sends {first[0]} to rank {high}, which expects {second[0]}, "
            f"and rank {high} sends {second[1]} to rank {low}, which expects {first[1]}. Exchange "
            "the sizes first, and make each output as large as what is sent to it."
        )
    advice = "Give it the same shape and dtype on every rank."
    if "object" in call:
        advice = "Give it a list of the same length on every rank."
    elif kind in ("all_gather", "gather"):
        advice += " To gather tensors of different lengths, use dist.all_gather_object."
    elif kind == "broadcast":
        advice += " If only the source knows the shape, use dist.broadcast_object_list."
    return (
        f"{call} was given {', '.join(first)} on rank {low}, and {', '.join(second)} on rank "
        f"{high}. {advice}"
    )


def transfer_text(*claims: Claim) -> str:
    received, sent = sorted(claims, key=lambda claim: claim.kind == "send")
    return (
        f"Rank {sent.ranks[0]} sends {', '.join(texts(sent.shapes))} to rank {received.ranks[0]}, "
        f"which expects {', '.join(texts(received.shapes))}. Receive into a tensor of the same "
        "size and dtype. If only the sender knows the shape, use dist.send_object_list and "
        "dist.recv_object_list."
    )
