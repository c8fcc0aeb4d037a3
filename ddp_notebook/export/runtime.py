"""The code that a script needs to make pushed values again. Its source is copied into the script.

So it imports the rest inside its functions, and uses nothing of ddp_notebook. The notebook takes
checksums with the same function.
"""

import contextlib
import sys
import typing


def sampled_checksum(
    value: object, definitions: list[object] | None = None, unread: set[str] | None = None
) -> tuple[int, float, float]:
    """A hash of a sample of a value's exact parts, and a weighted sum and the norm of its floats.

    The classes and functions from cells that it meets are added to `definitions`, and the
    names of the types whose contents it cannot compare to `unread`.
    """
    import functools
    import itertools
    import pathlib
    import types
    import zlib

    import numpy

    torch: typing.Any = sys.modules.get("torch")
    pandas: typing.Any = sys.modules.get("pandas")
    arrays: typing.Any = (numpy.ndarray, *([torch.Tensor] if torch else []))
    constants: typing.Any = (types.BuiltinFunctionType, types.ModuleType)
    constants += (torch.dtype, torch.device) if torch else ()
    queue, exact, scalars, floats = [value], list[object](), list[typing.Any](), list[typing.Any]()
    seen, unread = set[int](), set() if unread is None else unread

    def positions(size: int) -> typing.Any:
        most = 1024 if len(queue) < 16 else 64
        return numpy.arange(size) if size <= most else numpy.arange(-1, most) * 2654435761 % size

    def parts(item: typing.Any) -> typing.Any:
        kind = type(item)
        if isinstance(item, float | numpy.floating):
            scalars.append(item)
        elif isinstance(item, int | numpy.integer | numpy.bool_):
            exact.append(int(item) % 2**64)
        elif isinstance(item, str | bytes):
            exact.append((len(item), item[:200], item[-200:]))
        elif isinstance(item, list | tuple | range | dict | set | frozenset):
            exact.append(len(item))
            most = 128 if len(queue) < 16 else 8
            if isinstance(item, dict):
                ends = zip(item.items(), reversed(item.items()), range(most), strict=False)
                return [each for first, last, _ in ends for each in (*first, *last)]
            if not isinstance(item, set | frozenset):
                return [*item[:: len(item) // (2 * most) + 1], *item[-1:]]
            if len(item) <= 10_000:  # their order is not a part of the value
                return [sorted(each for each in item if type(each) is t) for t in (str, int)]
        elif isinstance(item, numpy.ndarray):
            exact.append((item.shape, item.dtype.str))
            sample = numpy.asarray(item).flat[positions(item.size)]
            if item.dtype.kind == "f":
                floats.append(sample)
            elif item.dtype.kind in "biuMm":
                exact.append(zlib.crc32(sample.tobytes()))
            else:
                return [[sample.real, sample.imag] if item.dtype.kind == "c" else sample.tolist()]
        elif isinstance(item, arrays):
            exact.append((tuple(item.shape), str(item.dtype)))
            if kind in (torch.Tensor, torch.nn.Parameter):
                index = torch.from_numpy(positions(item.numel())).to(item.device)
                sample = item.detach().take(index).cpu()
                return parts((sample.double() if sample.is_floating_point() else sample).numpy())
        elif pandas and isinstance(item, pandas.DataFrame | pandas.Series):
            exact.append(item.shape)
            rows = pandas.DataFrame(item.iloc[positions(len(item))])
            columns = [rows.iloc[:, n].to_numpy() for n in positions(rows.shape[1])[:64]]
            return [rows.index.to_numpy(), rows.columns.to_numpy(), *columns]
        elif item is None or isinstance(item, constants):
            exact.append(kind.__name__)
        elif id(item) not in seen:
            seen.add(id(item))
            return held(item)
        return ()

    def held(item: typing.Any) -> typing.Any:
        kind = type(item)
        if isinstance(item, type | types.FunctionType):
            if item.__module__ != "__main__":
                return ()
            if definitions is not None:
                definitions.append(item)
            if isinstance(item, types.FunctionType):
                closure = (cell.cell_contents for cell in item.__closure__ or ())
                return [item.__name__, item.__defaults__, item.__kwdefaults__, *closure]
            own = [base for base in reversed(item.__mro__) if base.__module__ == "__main__"]
            members = {n: v for base in own for n, v in vars(base).items() if n != "_abc_impl"}
            names = [n for n in sorted(members) if not (n.startswith("_") and n.endswith("_"))]
            return [members[n] for n in names if not hasattr(type(members[n]), "__get__")]
        if isinstance(item, pathlib.PurePath):
            return [str(item)]
        if isinstance(item, functools.partial):
            return [item.func, item.args, item.keywords]
        if isinstance(item, types.MethodType):
            return [item.__self__]
        if torch and isinstance(item, torch.nn.Module):
            return [*map(type, item.modules()), *item.parameters(), *item.buffers()]
        if torch and isinstance(item, torch.utils.data.DataLoader):
            return [item.dataset, item.sampler, item.batch_sampler, item.collate_fn]
        if kind.__module__ == "datasets.arrow_dataset":
            rows = item.with_format("arrow")[positions(len(item))[:64].tolist()]
            return [len(item), *rows.to_pydict().values()]
        exact.append(kind.__name__)
        state = getattr(item, "__dict__", {})
        if kind.__module__ == "__main__":
            slots = (getattr(item, name, None) for name in getattr(kind, "__slots__", ()))
            return [kind, *state.values(), *slots]
        # A library's other attributes may be times, paths or caches.
        data = (torch.utils.data.Dataset, torch.utils.data.Sampler) if torch else ()
        whole = isinstance(item, data) or kind.__module__ in ("types", "argparse")
        public = (v for name, v in state.items() if not name.startswith("_"))
        found = [v for v in public if whole or isinstance(v, arrays)]
        if not (found or whole):
            unread.add(kind.__name__)
        return found

    for item in itertools.islice(queue, 1000):  # it grows
        try:
            queue += parts(item)
        except Exception:  # an object's own code may raise anything
            unread.add(type(item).__name__)
    with numpy.errstate(all="ignore"):
        numbers = numpy.concatenate([scalars, *floats]).astype(float)
        finite = numpy.isfinite(numbers)
        exact.append(numpy.flatnonzero(~finite).tolist())
        numbers = numpy.arcsinh(numbers[finite])  # so that a large one does not hide the others
        total = (numbers * numpy.sin(numpy.arange(1.0, len(numbers) + 1) ** 2)).sum()
    norm = numpy.square(numbers).sum() ** 0.5
    return zlib.crc32(ascii(exact).encode()), float(f"{total:.9g}"), float(f"{norm:.3g}")


class NotebookProcess:
    """What the notebook's own process had: its variables, random generators and torch's modes.

    Cells may rebind any global, even `zip`, so the methods use only what is taken at the start.
    """

    def __init__(self, *, torch_seed: int = 0, numpy_seed: int = 0) -> None:
        import copy
        import random
        import types

        import numpy

        torch = self.torch = sys.modules["torch"]
        self.scope, self.copy = globals(), copy.deepcopy
        self.checksum = types.FunctionType(sampled_checksum.__code__, {**globals()})
        self.variables, self.pushed = dict[str, object](), dict[int, object]()
        arrays = numpy.random.RandomState(numpy.random.MT19937(numpy_seed))
        tensors = torch.Generator().manual_seed(torch_seed)
        self.modes: list[typing.Any] = [
            (random.getstate, random.setstate, random.Random(0).getstate()),
            (numpy.random.get_state, numpy.random.set_state, arrays.get_state()),
            (torch.get_rng_state, torch.set_rng_state, tensors.get_state()),
            (torch.get_default_dtype, torch.set_default_dtype, torch.float32),
            (torch.is_grad_enabled, torch.set_grad_enabled, True),
        ]

    @contextlib.contextmanager
    def cells(self, *names: str) -> typing.Iterator[None]:
        """A block that runs as in the notebook. It binds these names, which the rank has too."""
        import os
        import sys

        torch, scope, absent = self.torch, self.scope, self.modes  # which no variable is
        os.environ["MPLBACKEND"] = "agg"  # or a plot would wait for its window to close
        if "matplotlib" in sys.modules:
            sys.modules["matplotlib"].use("agg")
        hidden = [n for n, own in self.variables.items() if scope.get(n, absent) is not own]
        kept = {name: scope[name] for name in (*names, *hidden) if name in scope}
        scope.update(self.variables)
        before = {**scope}
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(gpus):  # a seed would reach the rank's GPU
            self.swap_modes()
            yield
            self.swap_modes()
        changed = {name for name, own in scope.items() if before.get(name, absent) is not own}
        self.variables = {n: scope[n] for n in {*self.variables, *changed, *names} if n in scope}
        scope.update(kept)

    def swap_modes(self) -> None:
        wanted, self.modes = self.modes, [(read, write, read()) for read, write, _ in self.modes]
        for _, write, mode in wanted:
            write(mode)

    def check(self, name: str, checksum: tuple[int, float, float], read_by: str = "") -> None:
        """Stop unless a variable is what it was in the notebook, apart from rounding."""
        exact, total, _ = self.checksum(self.scope.get(name), None, None)
        if exact == checksum[0] and (total - checksum[1]) ** 2 <= (1e-4 * checksum[2]) ** 2:
            return
        shared = f"{read_by} reads the notebook's {name}: if the ranks have one too, rename it. "
        raise SystemExit(
            f"Rank {self.torch.distributed.get_rank()}: {name} is not what it was in the notebook. "
            f"{shared if read_by else ''}Its cells may draw without a seed, take the order of a "
            "set, read a file that has changed, or need a cell that is marked as left out. Mend "
            "that in the notebook, run it and export again. To go on with this value, delete "
            f"the line with .check({name!r}, ...) from the script."
        )
