"""Which optimizer steps end an iteration of the training loop."""

import random

import pytest
import torch

from ddp_notebook.training.steps.iterations import Iteration


class Model:
    def __init__(self):
        self.parameters = [torch.zeros(1, requires_grad=True)]
        self.parameter_ids = frozenset(map(id, self.parameters))
        self.optimizer = torch.optim.SGD(self.parameters, 0.1)


@pytest.mark.parametrize("seed", range(20))
def test_an_iteration_ends_when_the_last_model_that_ran_is_stepped(seed):
    generator, iteration = random.Random(seed), Iteration()
    models, private = [Model() for _ in range(3)], Model()
    iteration.note_forward(models[0])
    assert iteration.ends_with(models[0].optimizer)
    for _ in range(20):
        used = generator.sample(models, generator.choice([1, 1, 2, 3]))
        for _ in range(generator.randint(1, 4)):
            for model in used * generator.randint(1, 2):  # twice is accumulation
                iteration.note_forward(model)
                if generator.random() < 0.2:  # an optimizer that only this rank steps
                    assert not iteration.ends_with(private.optimizer)
            order = generator.sample(used, len(used))
            ends = [iteration.ends_with(model.optimizer) for model in order]
            assert ends == [model is order[-1] for model in order]


def test_a_model_that_is_never_stepped_stops_being_awaited():
    iteration, student, teacher, ends = Iteration(), Model(), Model(), []
    for _ in range(20):
        iteration.note_forward(teacher)
        iteration.note_forward(student)
        ends.append(iteration.ends_with(student.optimizer))
    assert ends == [False] * 8 + [True] * 12
