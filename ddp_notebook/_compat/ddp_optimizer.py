"""Adapters for DDPOptimizer, which Dynamo puts between itself and the backend inside DDP."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from torch import fx

from ddp_notebook._compat import patches
from ddp_notebook._compat.patching import attributes_kept

_compiling = threading.local()


def _module() -> Any:
    return import_module("torch._dynamo.backends.distributed")


class Part(NamedTuple):
    """One of DDPOptimizer's splits."""

    nodes: list[fx.Node]
    params: list[str]  # the names of inputs, once for each use, from the split's end
    bytes: int
    extended: int


class Call:
    """One call of DDPOptimizer, which has not yet done anything."""

    def __init__(
        self, original: Any, optimizer: Any, gm: fx.GraphModule, inputs: list[Any], **options: Any
    ) -> None:
        self.gm, self.example_inputs, self._optimizer = gm, inputs, optimizer
        self._original = functools.partial(original, optimizer, gm, inputs, **options)
        self.backend = functools.partial(optimizer.backend_compile_fn, **options)
        self.code: list[str] = []  # of each split that `run` has compiled

    @property
    def caps(self) -> tuple[int, int]:
        """Its cap for the last split, and for the others."""
        return self._optimizer.first_bucket_cap, self._optimizer.bucket_bytes_cap

    def run(self) -> Any:
        """Let it cut and compile the graph, with the splits kept in the program's order.

        It would order them by their data alone, and so miss what one changes in place.
        """
        backend = self._optimizer.backend_compile_fn
        with (
            contextlib.ExitStack() as patched,
            attributes_kept(self._optimizer, "backend_compile_fn"),
        ):

            def in_order(split_module: Any, *args: Any, **kwargs: Any) -> Any:
                patched.close()  # a backend may split too
                return split_module(*args, **{**kwargs, "keep_original_order": True})

            def compile_split(gm: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
                patched.close()
                self.code.append(gm.code.strip())
                return backend(gm, *args, **kwargs)

            patched.enter_context(
                patches.split_module.replaced(lambda split: functools.partial(in_order, split))
            )
            self._optimizer.backend_compile_fn = compile_split
            return self._original()

    def parts(self) -> list[Part]:
        """The splits, in the order they run."""
        return [
            Part(b.nodes, b.params, b.size, b.opcount_increased_to_capture_external_output)
            for b in self._optimizer.buckets
        ]

    def set_parts(self, parts: Sequence[Part]) -> None:
        """Tell it of splits that were made in its place, for its log."""
        buckets = [_module().Bucket(p.bytes, p.params, nodes=p.nodes) for p in parts]
        self._optimizer.buckets = buckets
        _module().pretty_print_buckets(buckets, self._optimizer.bucket_bytes_cap)


@contextlib.contextmanager
def intercepted(handler: Callable[[Call], Any]) -> Iterator[None]:
    """Have `handler` compile the graph if the block calls DDPOptimizer. Call `install` first."""
    _compiling.handler = handler
    try:
        yield
    finally:
        _compiling.handler = None


def install(takes_any_cap: Callable[[], bool]) -> None:
    """Keep DDPOptimizer's splits in order, and let it take a cap under 1 MiB when that says so."""

    @patches.ddp_optimizer_compile.wrap
    def compile_graph(*args: Any, **kwargs: Any) -> Any:
        handler, _compiling.handler = getattr(_compiling, "handler", None), None
        return (handler or Call.run)(Call(*args, **kwargs))

    @patches.ddp_optimizer_init.wrap
    def configure(original: Any, *args: Any, **kwargs: Any) -> None:
        if takes_any_cap():
            kwargs["first_bucket_cap"] = kwargs["bucket_bytes_cap"]
        original(*args, **kwargs)
