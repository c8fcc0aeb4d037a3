"""What `Cluster.call` and `Cluster.map` send to the ranks, and what comes back."""

from dataclasses import dataclass

from ddp_notebook.records.jobs import Failure
from ddp_notebook.records.transfers import Holdings, Parcel

# The names under which values travel that become no variable. Messages show them.
FUNCTION, ARGUMENTS, RESULT = "the function", "the arguments", "the result"
MODULES = "the modules' settings"
HELD = FUNCTION, ARGUMENTS, MODULES
ITEM, ERROR = "the item", "the error"
UNSENT_RESULT = "_result"  # the variable that keeps a result which did not reach the notebook


@dataclass(frozen=True)
class Item:
    """One item of a map."""

    value: Parcel
    label: str  # such as "fit(0.1)"
    theirs: Holdings  # the notebook's, for the result


@dataclass(frozen=True)
class ErrorCopies:
    """An exception, pickled in several ways. The first that loads with the same `text` will do."""

    kind: str  # its class, by module and name
    text: str
    copies: tuple[Parcel, ...]


@dataclass(frozen=True)
class Free:
    """A notice that a rank wants an item. It has the result or the failure of its last one."""

    result: Parcel | None = None
    failure: Failure | None = None
    error: ErrorCopies | None = None
    is_last: bool = False  # it takes no more items
