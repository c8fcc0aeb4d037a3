"""Reads collectives from torch's flight recorders.

Up to torch 2.14 each backend records for itself. Later, a hook on the group records for all but the
older NCCL backend. It numbers differently, records calls that the backend then refuses, and never
marks a failed operation as ended.
"""

import math
import pickle
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ddp_notebook._compat import c10d, native, patches
from ddp_notebook.records.snapshots import Comm, Operation

_SAME_SIZE = ("all_reduce", "broadcast", "reduce")
_NCCL_DUMP = "_ZN4c10d15dump_nccl_traceB5cxx11Ebbb"  # c10d::dump_nccl_trace
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64"}
_DTYPES |= {"Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}


class Entry(NamedTuple):
    """One operation in the recorder. `number` counts the collectives of its `comm` from 1."""

    comm: Comm
    number: int
    is_p2p: bool
    created_ns: int
    thread: str
    raw: dict[str, Any]

    @property
    def done(self) -> bool:
        """Whether it has ended.

        An older Gloo only retires it. The older NCCL backend also retires one that has failed,
        while its kernel still spins.
        """
        retired = self.raw["retired"] and not self.raw["profiling_name"].startswith("nccl:")
        return bool(retired or self.raw["state"] == "completed")

    @property
    def retired_whole(self) -> bool:
        """Whether the watchdog saw it complete. Unlike `done`, this is never a false reading."""
        return bool(self.raw["retired"] and self.raw["state"] == "completed")

    @property
    def by_autograd(self) -> bool:
        """Whether one of autograd's threads issued it, as they do for DDP."""
        return bool(self.raw["thread_name"].startswith("pt_autograd"))

    def operation(self, place_of: Callable[[list[tuple[str, int]]], str]) -> Operation:
        """The entry as our own record. `place_of` picks the user's line from its stack."""
        entry = self.raw
        kind = entry["profiling_name"].partition(":")[2].strip("_").lower()
        kind = re.sub("all(?=reduce|gather)", "all_", kind)
        kind = re.sub(r"_(base|single|coalesced)$|.*(?=barrier$)", "", kind)
        dtype = next((_DTYPES.get(name, name.lower()) for name in entry["input_dtypes"]), "")
        sizes = entry["input_sizes"]
        # On NCCL these too must agree on every rank. Gloo checks them itself.
        alike = {"all_gather": entry["output_sizes"], "reduce_scatter": sizes}
        alike = alike if entry["profiling_name"].startswith("nccl") else {}
        compared = sizes if kind in _SAME_SIZE else alike.get(kind)
        frames = [(frame["filename"], frame["line"]) for frame in entry.get("frames", ())]
        return Operation(
            kind,
            self.comm,
            self.number,
            payload=f"{dtype}{list(sizes[0])}" if sizes and kind != "barrier" else "",
            elements=f"{dtype} {sum(map(math.prod, compared))}" if compared else "",
            done=self.done,
            # DDP issues from autograd's threads, on the cell's behalf.
            background=self.thread != str(threading.main_thread().ident)
            and not re.match("pt_autograd|pt_gloo", entry["thread_name"]),
            place=place_of(frames),
        )


class Recorder:
    """A reader of the entries that were made since the default group was last formed."""

    def __init__(self) -> None:
        self.begin()
        if c10d.has_hooked_recorders():
            patches.collectives.wrap(self._noting_refusal)

    def begin(self) -> None:
        """Forget the entries so far: the recorder outlives a group, and names are reused."""
        self.began_ns = time.time_ns()
        self._refused: dict[Comm, list[int]] = defaultdict(list)

    def entries(self, groups: Iterable[Any], *, stacks: bool) -> list[Entry]:
        """Each operation that was issued on these groups.

        Ask for `stacks` only while no cell is running. A backend that records for itself on a
        device queries the driver.
        """
        live = c10d.live_groups()
        comms = {(live[g][0], c10d.backend_of(g)): Comm(*live[g]) for g in groups if g in live}
        found, transfers = [], set()
        for entry in _dumped({backend for _, backend in comms}, stacks):
            backend, _, name = entry["profiling_name"].partition(":")
            comm = comms.get((entry["process_group"][0], backend))
            if not comm or entry["time_created_ns"] < self.began_ns:
                continue
            # A batch of transfers ends with an entry that passes for the collective before it.
            entry["is_p2p"] |= name == "coalesced" and (comm, entry["op_id"]) in transfers
            number, refused = entry["collective_seq_id"], self._refused.get(comm, ())
            if entry["is_p2p"]:
                transfers.add((comm, entry["op_id"]))
            elif number in refused:
                continue
            number -= sum(each < number for each in refused)
            created, thread = entry["time_created_ns"], entry["thread_id"]
            found.append(Entry(comm, number, entry["is_p2p"], created, thread, entry))
        return found

    def _noting_refusal(self, original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        began = time.time_ns()
        try:
            return original(group, *args, **kwargs)
        except Exception:
            thread = str(threading.get_ident())
            for entry in self.entries([group], stacks=False) if c10d.is_hooked(group) else ():
                if entry.created_ns >= began and entry.thread == thread and not entry.is_p2p:
                    self._refused[entry.comm].append(entry.raw["collective_seq_id"])
            raise


def _dumped(backends: Iterable[str], stacks: bool) -> list[dict[str, Any]]:
    # To name frames, torch looks into Inductor, and would spend seconds importing it first.
    stand_in = stacks and "_inductor" not in vars(torch)
    if stand_in:
        vars(torch)["_inductor"] = None
    try:
        traces = list(map(pickle.loads, _traces(backends, stacks)))
    finally:
        if stand_in:
            del vars(torch)["_inductor"]
    return [entry for trace in traces for entry in trace.get("entries", ())]


def _traces(backends: Iterable[str], stacks: bool) -> Iterator[bytes]:
    for backend in backends:
        own = {"nccl": "_dump_nccl_trace", "xccl": "_dump_xccl_trace"}.get(backend)
        named = {"backend": backend} if not own and c10d.has_hooked_recorders() else {}
        if backend == "nccl" and (without_gil := native.function(_NCCL_DUMP)):
            yield native.string_from(without_gil, True, stacks, False)
        elif dump := getattr(c10d.native, own or "_dump_fr_trace", None):
            yield dump(True, stacks, False, **named)
