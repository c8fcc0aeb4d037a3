"""Values between the notebook and the ranks."""

import io
import keyword
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle

from ddp_notebook.cluster.fleet import Fleet
from ddp_notebook.records.errors import ArgumentError


def push(fleet: Fleet, values: Mapping[str, Any], ranks: Sequence[int]) -> None:
    """Assign all the values on all these ranks, or nothing anywhere."""
    if not isinstance(values, Mapping):
        raise ArgumentError(f"push takes a mapping such as {{'x': x}}, not {values!r:.60}.")
    buffer = io.BytesIO()
    pickler = cloudpickle.Pickler(buffer)  # one for all, so that what they share stays shared
    for name, value in values.items():
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name):
            raise ArgumentError(f"{name!r} is not a variable name. Nothing was pushed.")
        try:
            pickler.dump(value)
        except Exception as error:
            raise ArgumentError(
                f"{name} cannot be pickled ({error}). Nothing was pushed. Make it in a %%ddp cell."
            ) from None
    staged = False
    try:
        fleet.call(ranks, "stage", names=list(values), pickled=buffer.getvalue())
        staged = True
    finally:
        finishing = {rank: fleet.submit(rank, "finish_push", keep=staged) for rank in ranks}
    fleet.collect(finishing)


def pull(fleet: Fleet, name: str, rank: int) -> Any:
    """A copy of one rank's variable."""
    return pickle.loads(fleet.call([rank], "fetch", name=name)[rank])
