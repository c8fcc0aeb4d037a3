"""What DDPOptimizer and the reducer did to one model on one rank."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Split:
    """A part of a graph that was compiled by itself."""

    params: tuple[str, ...]
    bytes: int  # as DDPOptimizer counted them: a parameter once for each use
    ops: int


@dataclass(frozen=True)
class Graph:
    """One of Dynamo's graphs, with its splits in forward order."""

    splits: tuple[Split, ...]


@dataclass(frozen=True)
class Bucket:
    """Gradients that are all-reduced together."""

    params: tuple[str, ...]
    bytes: int


@dataclass(frozen=True)
class ModelSplits:
    """The graphs of the latest forward, and the buckets in the order they are reduced."""

    name: str
    graphs: tuple[Graph, ...]
    buckets: tuple[Bucket, ...]
    ignored: tuple[str, ...]
    cap_bytes: int
    final: bool  # the reducer will not rebuild its buckets
    forwards: int


@dataclass(frozen=True)
class Finding:
    """Something worth knowing about the splits, with its fix."""

    code: str
    message: str
