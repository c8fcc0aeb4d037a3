"""What Dynamo, DDPOptimizer and the reducer did to one model on one rank."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Node:
    """One operation of a graph."""

    name: str
    op: str
    module: str  # within the module that the graph starts in
    value: str  # dtype and shape
    source: str  # the user's line
    args: tuple[int, ...]  # positions of the nodes that it reads
    reads: tuple[int, ...]  # positions of the graph's inputs that it reads
    counted: tuple[int, ...]  # those that DDPOptimizer looks at: plain positional arguments
    split: int
    output: bool
    kind: int = 0  # equal for the same operation in each repeat of a block
    weight: int = 1  # the operations that it stands for, as a checkpointed function does
    obstacle: str = ""  # why no cut may come just before it
    call: str = ""  # as Python, with ⟨3⟩ for the graph's input at position 3
    caller: str = ""  # the user's line that led to `source`, if that is a library's


@dataclass(frozen=True)
class Input:
    """An input of a graph: a parameter, a buffer or data."""

    name: str
    value: str
    bytes: int


@dataclass(frozen=True)
class Split:
    """A part of a graph that runs as one compiled function."""

    params: tuple[str, ...]
    bytes: int  # as DDPOptimizer counted them: a parameter once for each use
    ops: int
    extended: int = 0  # operations added beyond the cap, to reach a place where it can be cut
    code: str = ""
    cap: int = 0  # the bytes at which DDPOptimizer would close it, or 0 if it did not run
    filled_by: str = ""  # the parameter that took it to its cap, if one did
    filled_to: int = 0  # its bytes with that parameter
    why: str = "cap"  # it begins where it does: "cap", "repeat", or "start" for a graph's first
    obstacle: str = ""  # why it could not be cut where it reached its cap
    twin: int | None = None  # the graph's first split that runs the same compiled code, if another


@dataclass(frozen=True)
class Break:
    """A place in the model's code that could not be compiled as it was."""

    reason: str
    source: str
    library: str = ""  # the installed package that the place is in, if it is not the user's code


@dataclass(frozen=True)
class Graph:
    """One of Dynamo's graphs, with its splits in the order they run."""

    splits: tuple[Split, ...]
    nodes: tuple[Node, ...] = ()
    inputs: tuple[Input, ...] = ()
    module: str = ""  # where in the model it starts
    frame: int = 0  # the same for recompiles of one function
    compile: int = 0  # 0 for the first
    recompile_reason: str = ""
    ends_at: Break | None = None
    caps: tuple[int, ...] = ()  # DDPOptimizer's, in bytes, or none if it did not run
    reused: bool = False  # compiled for a wrapper whose settings were different
    failed_cuts: tuple[Break, ...] = ()  # splits that did not compile, and lost their cuts


@dataclass
class Compile:
    """One time that Dynamo compiled a function of the model."""

    step: int  # the wrapper's forward, from 1
    line: str  # that the failed guard is for, or else where the graph begins
    reason: str
    seconds: float  # with the backward's, once that has run


@dataclass(frozen=True)
class Prediction:
    """What `wrap` would make of a model's graphs at one cap."""

    cap_mb: float
    graphs: tuple[tuple[tuple[int, int], ...], ...]  # the bytes and the operations of each split
    buckets: int | None  # None if they would close by size


@dataclass(frozen=True)
class Parameter:
    """A parameter or a buffer of the model."""

    name: str
    value: str
    bytes: int
    role: str  # reduced, ignored, frozen or buffer
    aliases: tuple[str, ...] = ()  # its other names, if it is tied
    since: str = ""  # "frozen" or "unfrozen", if it has been since the model was wrapped


@dataclass(frozen=True)
class Bucket:
    """Gradients that are all-reduced together."""

    params: tuple[str, ...]
    bytes: int


@dataclass(frozen=True)
class WrapLine:
    """The names for a line of code that wraps a model again."""

    targets: tuple[str, ...] = ("model",)  # each holds the model. The first is passed to `wrap`.
    package: str = "ddp_notebook"  # the variable that holds this package, if one does
    wrapped: bool = False  # so it has settings to keep
    fixed: tuple[str, ...] = ()  # they hold it too, and cannot be assigned to
    renames: bool = False  # its state_dict keys have torch.compile's prefix, which wrap's lack

    def text(self, keywords: str = "") -> str:
        """The line, with these keywords, as in ``text("bucket_cap_mb=2")``."""
        if not self.targets:
            given = ["…", keywords]
            return f"wrap({', '.join(filter(None, given))})  # in the code that makes this model"
        given = [self.targets[0], keywords, "keep_settings=True" * self.wrapped]
        call = f"{self.package or 'ddp_notebook'}.wrap({', '.join(filter(None, given))})"
        line = "import ddp_notebook; " * (not self.package) + " = ".join([*self.targets, call])
        notes = ["state_dict keys lose _orig_mod."] * self.renames
        notes += [f"then make {', '.join(self.fixed)} again"] * bool(self.fixed)
        return "  # ".join([line, *notes])


@dataclass(frozen=True)
class ModelSplits:
    """The graphs of the latest forward, and the buckets in the order they are reduced."""

    name: str
    graphs: tuple[Graph, ...]
    buckets: tuple[Bucket, ...]
    parameters: tuple[Parameter, ...]
    caps: tuple[int, ...]  # the reducer's, in bytes. The last one repeats.
    other_graphs: tuple[Graph, ...] = ()  # compiled too, but not run by the latest forward
    breaks: tuple[Break, ...] = ()
    final: bool = True  # the reducer will not rebuild its buckets
    forwards: int = 0
    wrapping: str = "wrap"  # wrap, compile outside, compile inside, or eager
    root: str = ""  # the module's class, if it is one of torch's own
    cached_elsewhere: bool = False  # its forward has compiled code that we did not see made
    optimize_ddp: str = "ddp_optimizer"
    rebuilds: bool = True
    line: WrapLine = WrapLine()
    cap_list: bool = True  # the reducer takes a cap for each bucket, as from torch 2.11
    refused_bfloat16: bool = False  # Inductor did, since the GPU has none
    compiles: tuple[Compile, ...] = ()
    skipped: tuple[Break, ...] = ()  # what made Dynamo leave a whole function uncompiled
    limit: Break | None = None  # the guard that failed when the recompile limit was reached
    inherited: int = 0  # so many of the compiles were for an earlier wrapper, whose code it runs
    # Parameters that the loss left out, and DDP gave zeros, with the first step in which it did.
    unreached: Mapping[str, int] = field(default_factory=dict)
    finds_unused: bool = False  # DDP lets a forward leave parameters out
    predictions: tuple[Prediction, ...] = ()


@dataclass(frozen=True)
class Finding:
    """Something worth knowing about the splits, with its fix."""

    code: str
    message: str
    headline: str = ""  # for the line that ends a cell, if its code alone would not be enough


@dataclass(frozen=True)
class Flow:
    """Parameters whose gradients one split finishes and one bucket carries."""

    split: int | None  # counted across the graphs; None if they are in no graph
    bucket: int
    params: tuple[str, ...]
    bytes: int
    waits_for: int | None = None  # a later split that holds it up, if its bucket is misaligned
