"""`%ddp sync`: plans the copies, runs them, verifies them and reports what was done."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ddp_notebook.coordinator.jobs.runner import Runner
from ddp_notebook.coordinator.recovery import sync_notes
from ddp_notebook.coordinator.recovery.repair import still_differs, unequal_copies
from ddp_notebook.coordinator.recovery.replacements import Replacements
from ddp_notebook.coordinator.rpc.client import RpcClient
from ddp_notebook.diagnosis import counters, sync_plan
from ddp_notebook.diagnosis.matching import Counterparts, match
from ddp_notebook.diagnosis.repair_plan import Ranks
from ddp_notebook.diagnosis.sync_plan import Holdings, Planner, training_parts
from ddp_notebook.records import requests
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.replicas import Copy, Delivery, NotSent, Numbers, ObjectSummary
from ddp_notebook.views.words import ranks_text

Deliveries = Mapping[int, Delivery]


def sync(rpc: RpcClient, runner: Runner, names: Sequence[str], source: int) -> list[str]:
    """Copy state from `source` to the other ranks. Returns what to tell the user."""
    if names:
        rpc.call_main([source], requests.keep_error_locals(names)).results()
    inventories = rpc.call_main(rpc.ranks, requests.inventory()).results()
    summaries = rpc.call_main(rpc.ranks, requests.summarize()).results()
    holdings = {rank: Holdings(inventories[rank], summaries[rank]) for rank in rpc.ranks}
    offered = holdings[source]
    spellings = {_unquoted(path): path for path in offered.paths}
    names = [name if name in offered.paths else spellings.get(name, name) for name in names]
    others = [name for name in names if name not in offered.variables and name not in offered.paths]
    numbers = _numbers(rpc, others, source)
    names = [name for name in names if _unquoted(name) not in map(_unquoted, numbers)]
    sync_plan.refuse_unfit(names, source, offered)
    sync_plan.refuse_per_rank(names, holdings)
    copied, notes = list[str](), list[str]()
    if names or not numbers:
        copied, notes = _copy(rpc, runner, names, source, holdings)
    if numbers:
        rpc.call_main(rpc.ranks, requests.write_numbers(numbers)).results()
    elif not names:
        notes += _unequal_numbers(rpc)
    return sync_notes.summary(sync_notes.synced(numbers, source) + copied, notes)


def _unquoted(path: str) -> str:
    """The command line drops the quotes of a path that is typed as `runs['a']`."""
    return path.replace("'", "")


def _numbers(rpc: RpcClient, paths: Sequence[str], source: int) -> Numbers:
    """The source's whole numbers that these paths lead to, inside dicts, lists and objects."""
    if not paths:
        return {}
    held = rpc.call_main(rpc.ranks, requests.read_numbers(paths)).results()
    found = {p: n for p, n in held[source].items() if _unquoted(p) in map(_unquoted, paths)}
    for path in found:
        if lacking := [rank for rank in rpc.ranks if path not in held[rank]]:
            raise ArgumentError(
                f"{path} is no whole number on {ranks_text(lacking)}. Sync the variable that "
                "holds it instead."
            )
    return found


def _unequal_numbers(rpc: RpcClient) -> list[str]:
    """A note on the numbers that a fault's report has named, and that still differ."""
    histories = rpc.call_main(rpc.ranks, requests.number_history()).results()
    named = sorted({path for each in histories.values() for path in each.named})
    values = counters.unequal({rank: each.now for rank, each in histories.items()}, named)
    return [sync_notes.unequal_numbers(values)] if values else []


def _copy(
    rpc: RpcClient, runner: Runner, names: Sequence[str], source: int, holdings: dict[int, Holdings]
) -> tuple[list[str], list[str]]:
    """Copy these variables and training objects, or else all training state.

    Returns the lines on what was copied, and the notes on what needs the user's attention.
    """
    offered, fresh = holdings[source], runner.replacements.incomplete - {source}
    if not (names or fresh or training_parts(offered)):
        raise ArgumentError(f"Rank {source} has no DDP model. Name the variables to sync.")
    groups = match({rank: each.summary.parts for rank, each in holdings.items()})
    planners = {r: Planner(source, r, holdings, groups) for r in rpc.ranks if r != source}
    plans = {
        rank: planner.named(names) if names else planner.everything(fresh=rank in fresh)
        for rank, planner in planners.items()
    }
    deliveries = {rank: plan.delivery for rank, plan in plans.items()}
    training = {part.key: part for part in training_parts(offered)}
    in_frames = rpc.call_main([source], requests.error_locals()).results()[source]
    local = {key: place for key, place in in_frames.items() if key in training}
    not_sent = _deliver(rpc, runner, source, deliveries, keep_frames=bool(local))

    parts = offered.summary.parts
    checked = _with_arrivals(deliveries, offered)
    failed = unequal_copies(rpc, source, checked)
    unmatched: dict[str, list[int]] = {}
    for rank, plan in plans.items():
        for part in plan.unmatched:
            unmatched.setdefault(part.key, []).append(rank)
    notes = [sync_notes.about_to_be_lost(local.values(), source)] if local else []
    notes += [still_differs(parts[key].name, ranks, source) for key, ranks in failed.items()]
    notes += [_unmatched(parts[key], r, source, deliveries) for key, r in unmatched.items()]

    wrong, copied = {*failed, *unmatched}, list[str]()
    whole = list(dict.fromkeys(name for each in deliveries.values() for name in each.whole))
    if names:
        keys = {n: set(v.parts.values()) for n, v in offered.variables.items()}
        sent = dict.fromkeys([*names, *whole])
        synced = [n for n in sent if wrong.isdisjoint(keys.get(n) or [offered.paths.get(n)])]
        in_place = {copy.source_key for each in deliveries.values() for copy in each.in_place}
        for name in synced:
            if name in keys and offered.variables[name].kind == "holder" and name not in whole:
                held = offered.variables[name].parts
                if paths := [path for path, key in held.items() if key in in_place]:
                    copied.append(sync_notes.in_part(name, paths))
                    inside = [g for g in groups if source in g and g[source].key in keys[name]]
                    notes += _left_out(inside, source, in_place)
    else:
        reached = [{copy.source_key for copy in each.in_place} for each in checked.values()]
        behind = {k for name in not_sent.refused for k in offered.variables[name].parts.values()}
        wrong |= {key for key in behind if not all(key in each for each in reached)}
        synced = [part.path for key, part in training.items() if part.path and key not in wrong]
        unnamed = [p for key, p in training.items() if not (p.path or key in local or key in wrong)]
        notes += _unnamed_models(rpc, source, unnamed, checked)
        notes += _left_out(groups, source, training)
    if fresh and not names:
        others = [name for name in whole if name not in synced]
        copied += sync_notes.new_ranks(fresh, source, others, offered.variables)
        notes += _arrival_notes(source, fresh, holdings, whole, not_sent)
        runner.replacements.filled(not_sent.refused)
    elif fresh:
        notes += _still_missing(rpc, runner.replacements, source)
    if not_sent.parts:
        receivers = [rank for rank, each in deliveries.items() if each.whole]
        notes.append(sync_notes.placeholders(not_sent.parts, receivers))
    return sync_notes.synced(synced, source) + copied, notes


def _deliver(
    rpc: RpcClient,
    runner: Runner,
    source: int,
    deliveries: dict[int, Delivery],
    *,
    keep_frames: bool,
) -> NotSent:
    """Run the copies. Returns what could not be sent, and removes that from `deliveries`.

    A sync frees the last error's frames, as a cell does, unless it is to `keep_frames`.
    """
    if any(delivery.whole for delivery in deliveries.values()):
        # First, so that a failed sync changes nothing.
        rpc.call_main(rpc.ranks, requests.renew_reducers()).results()
    job = requests.repair if keep_frames else requests.sync
    not_sent = NotSent()
    pending = dict(deliveries)
    while pending:
        packed = rpc.call_main([source], requests.prepare_sync(pending)).results()[source]
        outcomes, _ = runner.run(job(source, pending), rpc.ranks)
        for rank, delivery in list(pending.items()):
            unloadable = outcomes[rank].value or {}  # then that rank has taken nothing
            left = packed[rank].refused | unloadable
            not_sent.refused |= left
            whole = tuple(name for name in delivery.whole if name not in left)
            deliveries[rank] = pending[rank] = replace(delivery, whole=whole)
            if not unloadable:
                not_sent.parts += packed[rank].parts
                not_sent.with_rank |= packed[rank].with_rank
                del pending[rank]
    return not_sent


def _with_arrivals(deliveries: Deliveries, offered: Holdings) -> dict[int, Delivery]:
    """The deliveries, plus a `Copy` to verify for each training object that was sent whole."""
    training = {part.key for part in training_parts(offered) if part.kind != "hook"}

    def extended(delivery: Delivery) -> Delivery:
        keys = {key for name in delivery.whole for key in offered.variables[name].parts.values()}
        arrived = [Copy(key, key) for key in (keys & training) - dict(delivery.held).keys()]
        return replace(delivery, in_place=(*delivery.in_place, *arrived))

    return {rank: extended(delivery) for rank, delivery in deliveries.items()}


def _unmatched(part: ObjectSummary, ranks: list[int], source: int, sent: Deliveries) -> str:
    """The note on an object that these ranks have nothing like."""
    arrived = all(sync_notes.root(part.path) in sent[rank].whole for rank in ranks)
    if part.kind == "model" and arrived:  # its path leads only to the module inside it
        return sync_notes.without_wrapper(part.path)
    return sync_notes.no_counterpart(part.name, ranks, source)


def _unnamed_models(
    rpc: RpcClient, source: int, parts: list[ObjectSummary], sent: Deliveries
) -> list[str]:
    """Notes on the models among these that were not garbage. One may have gone inside a class."""
    models = [part for part in parts if part.kind == "model"]
    now = rpc.call_main(rpc.ranks, requests.summarize()).results() if models else {}
    notes = []
    for model in (each for each in models if each.key in now[source].parts):
        updated = {r for r in sent if any(c.source_key == model.key for c in sent[r].in_place)}
        lacking = [r for r in model.members if r not in updated and model.key not in now[r].parts]
        notes.append(sync_notes.unnamed(model.name, lacking, source))
    return notes


def _left_out(groups: list[Counterparts], source: int, covered: Collection[str]) -> list[str]:
    """Notes on the training state in `groups` that the sync did not cover."""
    held = ((group[source], group.values()) for group in groups if source in group)
    unequal = (part for part, others in held if any(each.sums != part.sums for each in others))
    left = (part for part in unequal if part.serves and part.key not in covered)
    copies = [part for part in left if part.guessed]
    notes = [sync_notes.unequal_copies(copies, source)] if copies else []
    for group in groups:
        first = group[min(group)]
        if first.kind == "model" and first.path and source not in first.members:
            notes.append(sync_notes.other_group(first.name, min(group), source))
    return notes


def _arrival_notes(
    source: int, fresh: Ranks, holdings: dict[int, Holdings], arrived: list[str], not_sent: NotSent
) -> list[str]:
    offered = holdings[source].variables
    data = [n for n in arrived if offered[n].kind in ("value", "module", "holder", "loader")]
    own = [name for name in data if offered[name].from_rank or name in not_sent.with_rank]
    elsewhere = {
        name: rank
        for rank in sorted(set(holdings) - set(fresh), reverse=True)
        for name in holdings[rank].variables
        if name not in offered
    }
    notes = [sync_notes.per_rank_values(own, fresh, source)] if own else []
    notes += sync_notes.refused(not_sent, offered, fresh, source)
    return notes + sync_notes.elsewhere(elsewhere, source)


def _still_missing(rpc: RpcClient, new: Replacements, source: int) -> list[str]:
    held = rpc.call_main([source, *new.incomplete], requests.inventory()).results()
    lacking = {rank: [n for n in held[source] if n not in held[rank]] for rank in new.incomplete}
    models = {name for name, each in held[source].items() if each.kind in ("model", "holder")}
    new.incomplete = {rank for rank, names in lacking.items() if names}
    new.empty &= {rank for rank, names in lacking.items() if models.intersection(names)}
    names = sorted({name for each in lacking.values() for name in each})
    return [sync_notes.still_missing(names, new.incomplete, source)] if names else []
