"""`%ddp sync`: plans the copies, runs them, verifies them and reports what was done."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ddp_notebook.coordinator.jobs.runner import Runner
from ddp_notebook.coordinator.recovery.repair import still_differs, unequal_copies
from ddp_notebook.coordinator.recovery.replacements import Replacements
from ddp_notebook.coordinator.rpc.client import RpcClient
from ddp_notebook.diagnosis import counters, repair_plan, sync_plan
from ddp_notebook.diagnosis.matching import Counterparts, match
from ddp_notebook.diagnosis.repair_plan import Ranks
from ddp_notebook.diagnosis.sync_plan import Holdings, Planner, training_parts
from ddp_notebook.records import requests
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.replicas import Copy, Delivery, NotSent, Numbers
from ddp_notebook.views.words import listed, ranks_text, spans

_MOST_NAMES = 40
Deliveries = Mapping[int, Delivery]


def sync(rpc: RpcClient, runner: Runner, names: Sequence[str], source: int) -> list[str]:
    """Copy state from `source` to the other ranks. Returns what to tell the user."""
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
    notes = _copy(rpc, runner, names, source, holdings) if names or not numbers else []
    if numbers:
        rpc.call_main(rpc.ranks, requests.write_numbers(numbers)).results()
        notes.insert(0, f"Synced {listed(numbers, _MOST_NAMES)} from rank {source}.")
    return notes if names or numbers else notes + _unequal_numbers(rpc)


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
    return [f"Not synced, and unequal: {listed(values)}. Name them to sync them."] * bool(values)


def _copy(
    rpc: RpcClient, runner: Runner, names: Sequence[str], source: int, holdings: dict[int, Holdings]
) -> list[str]:
    """Copy these variables and training objects, or else all training state."""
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
    not_sent = _deliver(rpc, runner, source, deliveries)

    parts = offered.summary.parts
    checked = _with_arrivals(deliveries, offered)
    failed = unequal_copies(rpc, source, checked)
    problems = [still_differs(parts[key].name, ranks, source) for key, ranks in failed.items()]
    unmatched: dict[str, list[int]] = {}
    for rank, plan in plans.items():
        for part in plan.unmatched:
            unmatched.setdefault(part.key, []).append(rank)
    problems += [_no_counterpart(parts[key].name, r, source) for key, r in unmatched.items()]

    wrong = {*failed, *unmatched}
    if names:
        whole = [name for each in deliveries.values() for name in each.whole]
        sent = [*names, *whole]
        keys = {n: set(v.parts.values()) for n, v in offered.variables.items()}
        synced = [n for n in sent if wrong.isdisjoint(keys.get(n) or [offered.paths.get(n)])]
        for name in synced:
            if name in keys and offered.variables[name].kind == "holder" and name not in whole:
                problems += _holder_notes(name, offered, groups, source, deliveries)
    else:
        reached = [{copy.source_key for copy in each.in_place} for each in checked.values()]
        behind = {k for name in not_sent.refused for k in offered.variables[name].parts.values()}
        wrong |= {key for key in behind if not all(key in each for each in reached)}
        good = [p for p in training_parts(offered) if p.key not in wrong]
        synced = [p.name for p in good if p.path or p.kind == "model"]
        problems += _left_out(groups, source, {part.key for part in training_parts(offered)})
    notes = [f"Synced {listed(synced, _MOST_NAMES)} from rank {source}."] * bool(synced)
    if fresh and not names:
        notes += _arrival_notes(source, fresh, holdings, deliveries, not_sent)
        runner.replacements.filled(not_sent.refused)
    elif fresh:
        notes += _still_missing(rpc, runner.replacements, source)
    if not_sent.parts:
        notes.append(
            f"Not copied, and an error to use: {listed(not_sent.parts)}. Assign only those again, "
            f"with %%ddp --ranks {spans(r for r, each in deliveries.items() if each.whole)}."
        )
    return notes + problems


def _deliver(
    rpc: RpcClient, runner: Runner, source: int, deliveries: dict[int, Delivery]
) -> NotSent:
    """Run the copies. Returns what could not be sent, and removes that from `deliveries`."""
    if any(delivery.whole for delivery in deliveries.values()):
        # First, so that a failed sync changes nothing.
        rpc.call_main(rpc.ranks, requests.renew_reducers()).results()
    not_sent = NotSent()
    pending = dict(deliveries)
    while pending:
        packed = rpc.call_main([source], requests.prepare_sync(pending)).results()[source]
        outcomes, _ = runner.run(requests.sync(source, pending), rpc.ranks)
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


def _no_counterpart(name: str, ranks: Collection[int], source: int) -> str:
    variable = name.replace("[", ".").partition(".")[0]
    return (
        f"Not synced: {name} has no counterpart on {ranks_text(ranks)}. To replace all of "
        f"{variable} there, run `del {variable}` under %%ddp --ranks {spans(ranks)}, and then: "
        f"%ddp sync {variable} --from {source}"
    )


def _holder_notes(
    name: str, offered: Holdings, groups: list[Counterparts], source: int, deliveries: Deliveries
) -> list[str]:
    """What was synced of an object that holds a DDP model, and what was not."""
    held = offered.variables[name].parts
    sent = {copy.source_key for each in deliveries.values() for copy in each.in_place}
    paths = listed(path for path, key in held.items() if key in sent)
    inside = [group for group in groups if source in group and group[source].key in held.values()]
    rest = f"In {name} that is {paths}. The rest of it stays each rank's own."
    return [rest, *_left_out(inside, source, sent)] if paths else []


def _left_out(groups: list[Counterparts], source: int, covered: Collection[str]) -> list[str]:
    """Notes on the training state in `groups` that the sync did not cover."""
    held = ((group[source], group.values()) for group in groups if source in group)
    unequal = (part for part, others in held if any(each.sums != part.sums for each in others))
    left = (part for part in unequal if part.serves and part.key not in covered)
    copies = [part for part in left if part.guessed]
    notes = []
    if copies:
        notes.append(
            f"Not synced, and unequal: {listed(part.name for part in copies)}. Leave out what "
            f"differs on purpose, and run:\n    {repair_plan.sync_line(copies, source)}\n"
            + repair_plan.TRACK_ADVICE
        )
    for group in groups:
        first = group[min(group)]
        if first.kind == "model" and first.path and source not in first.members:
            notes.append(
                f"Not synced: rank {source} is not in the group of {first.name}. For that: "
                f"%ddp sync --from {min(group)}"
            )
    return notes


def _arrival_notes(
    source: int, fresh: Ranks, holdings: dict[int, Holdings], sent: Deliveries, not_sent: NotSent
) -> list[str]:
    offered, who = holdings[source].variables, ranks_text(fresh)
    arrived = list(dict.fromkeys(name for rank in fresh for name in sent[rank].whole))
    data = [n for n in arrived if offered[n].kind in ("value", "module", "holder", "loader")]
    own = [name for name in data if offered[name].from_rank or name in not_sent.with_rank]
    plain = [name for name in data if name not in own and offered[name].kind != "loader"]
    again = f"with %%ddp --ranks {spans(fresh)}"
    notes = [f"Sent {who} every variable that could be copied: {len(arrived):,} in all."]
    if own:
        notes.append(
            f"Computed from the rank, and now rank {source}'s there: {listed(own, _MOST_NAMES)}. "
            f"Set only the per-rank values again, {again}. Make no model or optimizer again."
        )
    values = f"{listed(plain, _MOST_NAMES)}, and " if plain else ""
    notes.append(
        f"Also rank {source}'s, in case each rank had its own: {values}any buffers of the models. "
        "The random generators there are newly seeded."
    )
    for name, why in not_sent.refused.items():
        if why.startswith("each rank has its own"):
            advice = "Every rank must make it again, and what it held needs a checkpoint"
        elif why.startswith("a tensor or a layer"):
            advice = "To send it with the rest, track that again without per_rank, and sync"
        elif offered[name].kind in ("holder", "model"):
            advice = (
                "Making it again would lose its training. Give its module and optimizer variables "
                f"of their own under %%ddp --ranks {source}, and sync those"
            )
        else:
            advice = f"Make only that again, {again}"
        notes.append(f"Not copied: {name} ({why}). {advice}.")
    elsewhere = {
        name: rank
        for rank in sorted(set(holdings) - set(fresh), reverse=True)
        for name in holdings[rank].variables
        if name not in offered
    }
    if elsewhere:
        names = listed(elsewhere, _MOST_NAMES)
        notes.append(f"Not copied, since rank {source} lacks them: {names}.")
    return notes


def _still_missing(rpc: RpcClient, new: Replacements, source: int) -> list[str]:
    held = rpc.call_main([source, *new.incomplete], requests.inventory()).results()
    lacking = {rank: [n for n in held[source] if n not in held[rank]] for rank in new.incomplete}
    models = {name for name, each in held[source].items() if each.kind in ("model", "holder")}
    new.incomplete = {rank for rank, names in lacking.items() if names}
    new.empty &= {rank for rank, names in lacking.items() if models.intersection(names)}
    names = sorted({name for each in lacking.values() for name in each})
    return [
        f"Still missing on {ranks_text(new.incomplete)}: {listed(names, _MOST_NAMES)}\n"
        f"To send those too: %ddp sync --from {source}"
    ] * bool(names)
