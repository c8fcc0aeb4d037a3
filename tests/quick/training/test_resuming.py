"""Where the ranks' loaders go on after a fault has stopped them up to a step apart."""

import random

import pytest

from ddp_notebook.training.data import resuming

BATCH_SIZE = 4


def position(epoch, batches):
    draws = None if batches is None else batches * BATCH_SIZE
    return {"epoch": epoch, "batches": batches, "draws": draws, "base_seed": epoch}


def after(steps, length, rng, *, in_the_next_step):
    """A loader after some steps. At an epoch's edge it may be in either pass, or between them."""
    epoch, batches = divmod(steps, length)
    if batches or in_the_next_step or not epoch:
        return position(epoch, batches)
    return rng.choice([position(epoch - 1, length), position(epoch - 1, None), position(epoch, 0)])


def steps_before(place, length):
    if place["draws"] is None:
        return place["next_epoch"] * length
    assert place["draws"] == place["batches"] * BATCH_SIZE
    return place["epoch"] * length + place["batches"]


@pytest.mark.parametrize("length", [1, 2, 5])
def test_every_rank_goes_on_after_the_last_step_that_any_rank_took(length):
    rng = random.Random(length)
    for _ in range(500):
        steps = rng.randint(1, 3 * length)
        everyones = [after(steps, length, rng, in_the_next_step=False)]
        for _ in range(rng.randint(0, 3)):
            # A rank that is behind has reduced that step's gradients, and not applied them.
            behind = rng.random() < 0.5
            everyones.append(after(steps - behind, length, rng, in_the_next_step=behind))
        rng.shuffle(everyones)
        next_epoch = max(each["epoch"] for each in everyones) + 1  # as the ranks agree after a cell
        everyones = [each | {"next_epoch": next_epoch} for each in everyones]
        places = [resuming.agreed(own, everyones) for own in everyones]
        assert {steps_before(place, length) for place in places} == {steps}, everyones
        assert len({place["draws"] for place in places}) == 1, everyones
