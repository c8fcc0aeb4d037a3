"""Finds mistakes that raise no error: equal batches, a model with no DDP, a share read alone."""

from collections.abc import Collection, Mapping, Sequence

from ddp_notebook.records.jobs import CELL_FILE
from ddp_notebook.records.replicas import Batches, Samples, Unwrapped
from ddp_notebook.views.words import ranks_text

_FOR_TRAINER = {
    "transformers": "make its TrainingArguments and the Trainer again in a %%ddp cell, on CPU "
    "ranks with use_cpu=True",
    "lightning": "make the Trainer again with devices=world_size, and no other strategy than DDP",
}


def trainer_without_ddp(framework: str, ranks: Collection[int]) -> str:
    """The line for a framework's Trainer that has taken a step alone on each of these ranks."""
    return (
        f"A Trainer trains without DDP on {ranks_text(ranks)}, so each trains its own copy. To "
        f"train one model together, {_FOR_TRAINER[framework]}. Do not wrap the model yourself."
    )


def silent_mistakes(by_rank: Mapping[int, Samples], world_size: int) -> dict[str, str]:
    """A line for each model or loader that has one, by a key that lasts as long as that."""
    found = {}
    for key in dict.fromkeys(key for each in by_rank.values() for key in each.batches):
        batches = {rank: each.batches[key] for rank, each in by_rank.items() if key in each.batches}
        first = batches[min(batches)]
        if set(batches) == set(first.members) and _same_batches(list(batches.values())):
            found[key] = (
                f"All ranks trained {first.name} on the same batches, which gains nothing over one "
                "rank. Give each its share with ddp_notebook.loader(dataset, batch_size=...)."
            )
    for key in dict.fromkeys(key for each in by_rank.values() for key in each.unwrapped):
        models = {r: each.unwrapped[key] for r, each in by_rank.items() if key in each.unwrapped}
        if _trained_apart(list(models.values())):
            name = models[min(models)].name
            advice = f"{name or 'model'} = ddp_notebook.wrap({name or 'model'})"
            found[key] = (
                f"{name or 'A model'} trained on {ranks_text(models)} without DDP, so each has "
                f"trained its own copy. To train one together: {advice}"
            )
    shares = {rank: each.shares for rank, each in by_rank.items() if each.shares is not None}
    for rank, own in shares.items() if len(shares) == len(by_rank) else ():
        for line in (line for line, ended in own.items() if ended):
            if sum(line in other for other in shares.values()) == 1:
                place = CELL_FILE.sub(r"cell \1", ", line ".join(line.rsplit(":", 1)))
                found[line] = (
                    f"Only rank {rank} read the loader from {place}, and so saw one sample in "
                    f"{world_size}. To read all on one rank, give it shard=False and pad=False."
                )
    return found


def _same_batches(ranks: Sequence[Batches]) -> bool:
    """Equal inputs are not enough: the targets may differ, or the model may draw its own data."""
    if len(ranks) < 2 or len({each.inputs for each in ranks}) > 1:
        return False
    if len({each.losses for each in ranks}) == 1 and None not in ranks[0].losses:
        return True
    return ranks[0].has_dropout and len(set(ranks[0].inputs)) > 1


def _trained_apart(ranks: Sequence[Unwrapped]) -> bool:
    """Code that averages by hand communicates, and keeps the weights equal."""
    if len(ranks) < 2 or len({each.shapes for each in ranks}) > 1:
        return False
    return len({each.checksum for each in ranks}) > 1 or not any(r.communicated for r in ranks)
