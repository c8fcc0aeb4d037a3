"""Which rank has which variable, and what `sync` must therefore send."""

from collections.abc import Collection, Mapping, Sequence

from ddp_notebook.cluster.fleet import Fleet
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.jobs import Delivery
from ddp_notebook.records.snapshots import Variable
from ddp_notebook.views.words import ranks_text, spans, unknown_name

Inventory = Mapping[str, Variable]

_OWN = ("rank", "local_rank", "device")
_TRAINING = ("model", "holder", "optimizer", "scheduler", "scaler")


def training_names(inventory: Inventory) -> list[str]:
    """The DDP models, their optimizers and schedulers, and the gradient scalers."""

    def serves_a_model(name: str | None) -> bool:
        variable = inventory.get(name or "")
        return variable is not None and (variable.kind == "model" or serves_a_model(variable.needs))

    return [
        name
        for kind in _TRAINING
        for name, variable in inventory.items()
        if variable.kind == kind and (kind in ("holder", "scaler") or serves_a_model(name))
    ]


def deliveries(
    names: Sequence[str], source: int, inventories: Mapping[int, Inventory]
) -> dict[int, Delivery]:
    """What each other rank gets. A name brings along what it points into, where that is missing."""
    offered = inventories[source]
    for name in names:
        if name in _OWN:
            raise ArgumentError(f"{name} is each rank's own, and cannot be synced.")
        if name not in offered:
            raise ArgumentError(f"On rank {source}: {unknown_name(name, offered)}")
        if offered[name].kind == "sharded":
            raise ArgumentError(
                f"{name} is sharded: each rank holds a different part. Leave it out, and make it "
                "again or load it from a checkpoint."
            )

    def delivery(own: Inventory) -> Delivery:
        held = {
            n: v.kind for n, v in offered.items() if v.kind != "value" and v.kind == _kind(own, n)
        }
        whole = [name for name in names if name not in held]
        for name in whole:  # grows as we go
            if (needed := offered[name].needs) and needed not in held and needed not in whole:
                whole.append(needed)
        in_place = tuple(part for n in names if n in held for part in offered[n].parts or [n])
        return Delivery(tuple(whole), in_place, tuple(held.items()))

    return {rank: delivery(own) for rank, own in inventories.items() if rank != source}


def replacement_notes(fleet: Fleet, new: Sequence[int], fresh: Collection[int]) -> list[str]:
    """The line that brings new ranks up to date, and what they will lack even then."""
    survivors = [rank for rank in fleet.ranks if rank not in fresh]
    survivors = survivors or [rank for rank in fleet.ranks if rank not in new]
    notes = [f"Started a new process for {ranks_text(new)}."]
    if not survivors:
        return [f"{notes[0]} No rank survived, so run your cells again."]
    inventories = fleet.call([survivors[0], *new], "inventory")
    offered = inventories[survivors[0]]
    if names := training_names(offered):
        notes.append(
            f"To go on from rank {survivors[0]}'s step, run:\n"
            f"    %ddp sync {' '.join(names)} --from {survivors[0]}"
        )
    return notes + lacking_notes(survivors[0], inventories, names)


def lacking_notes(
    source: int, inventories: Mapping[int, Inventory], besides: Collection[str] = ()
) -> list[str]:
    """The names that the source has and others lack."""
    lacking = {
        rank: [name for name in inventories[source] if name not in own and name not in besides]
        for rank, own in inventories.items()
    }
    ranks = [rank for rank, names in lacking.items() if names]
    names = sorted({name for each in lacking.values() for name in each})
    return [
        f"Still missing on {ranks_text(ranks)}: {' '.join(names)}\n"
        f"Run their cells again with %%ddp --ranks {spans(ranks)}, or name those that are the same "
        f"on every rank in %ddp sync NAME... --from {source}"
    ] * bool(names)


def _kind(inventory: Inventory, name: str) -> str | None:
    return inventory[name].kind if name in inventory else None
