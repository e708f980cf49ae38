"""What cannot work is refused by name, and the way that the message shows does work."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.utils.data import DataLoader, IterableDataset

import shoal
from tests.support.plain import assert_same, train_plainly
from tests.support.small import adding, total

pytestmark = pytest.mark.usefixtures("forked_roles")

ROWS = torch.linspace(-1, 1, 8)[:, None]


def sgd(module):
    return torch.optim.SGD(module.parameters(), 0.1)


def test_a_gan_takes_one_step_for_both_networks():
    def losses(gan, real):
        fake = gan.critic(gan.maker(real.flip(0)))
        return {gan.critic: (fake - gan.critic(real)).tanh().mean(), gan.maker: -fake.mean()}

    def backward(gan, real):
        for network, loss in losses(gan, real).items():
            loss.backward(inputs=list(network.parameters()), retain_graph=True)

    gan = nn.ModuleDict({"maker": nn.Linear(1, 1), "critic": nn.Linear(1, 1)})
    reference, data = copy.deepcopy(gan), DataLoader(ROWS, 2)
    trainer = shoal.Trainer(gan, [sgd(gan.maker), sgd(gan.critic)])
    with pytest.raises(shoal.ShoalError, match=r"For a GAN.*backward\(inputs="):
        for _ in trainer.batches(data, max_epochs=1):
            trainer.step()
            trainer.step()
    for real in trainer.batches(data, max_epochs=1):
        backward(gan, real)
        trainer.step()
    for real in data:
        reference.zero_grad()
        backward(reference, real)
        sgd(reference).step()
    assert_same(gan, reference)


def test_an_iterable_dataset_becomes_a_list():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter([1.0, 2.0])

    with pytest.raises(shoal.ShoalError, match=r"IterableDataset.*list\(dataset\)"):
        adding().fit(DataLoader(Stream()), max_epochs=1)
    (trainer := adding()).fit(DataLoader(list(Stream())), max_epochs=1)
    assert total(trainer) == 3


def test_max_norm_becomes_renorm():
    table = nn.Embedding(4, 3, max_norm=0.5)
    with pytest.raises(shoal.ShoalError, match=r"max_norm.*renorm"):
        shoal.Trainer(table, sgd(table))
    limited = copy.deepcopy(table)(torch.arange(4))
    table.max_norm = None
    torch.testing.assert_close(table(torch.arange(4)).renorm(2, 0, 0.5), limited)

    def step_fn(table, ids):
        return table(ids).renorm(2, 0, 0.5)[:, 0].sum()

    reference, data = copy.deepcopy(table), DataLoader(range(4), 2)
    shoal.Trainer(table, sgd(table), step_fn=step_fn).fit(data, max_epochs=1)
    train_plainly(reference, [sgd(reference)], step_fn, data)
    assert_same(table, reference)


@pytest.mark.parametrize("through", [torch.Tensor.detach, lambda weight: weight.data])
def test_a_teacher_becomes_buffers(through):
    def step_fn(pair, rows):
        through(pair.teacher).lerp_(pair.student.weight.detach(), 0.5)
        taught = functional_call(pair.student, {"weight": pair.teacher}, rows).detach()
        return (pair.student(rows) - taught - 1).square().mean()

    pair, data = nn.ModuleDict({"student": nn.Linear(1, 1)}), DataLoader(ROWS, 2)
    pair.teacher = nn.Parameter(torch.zeros(1, 1), requires_grad=False)
    with pytest.raises(shoal.ShoalError, match=r"'teacher'.*For a teacher.*buffers"):
        shoal.Trainer(pair, sgd(pair.student), step_fn=step_fn).fit(data, max_epochs=1)
    del pair.teacher
    pair.register_buffer("teacher", torch.zeros(1, 1))
    reference, rules = copy.deepcopy(pair), {"teacher": "last"}
    shoal.Trainer(pair, sgd(pair), step_fn=step_fn, buffer_merge=rules).fit(data, max_epochs=1)
    train_plainly(reference, [sgd(reference)], step_fn, data)
    assert_same(pair, reference)


class Counting(torch.optim.SGD):
    def step(self):
        self.count = getattr(self, "count", 0) + 1


class Wrapping(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.inner = torch.optim.SGD(parameters)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        self.inner.step()


class Asserting(torch.optim.SGD):
    def step(self, closure=None):
        assert closure, "it needs a closure"


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (torch.optim.LBFGS, r"LBFGS.step\(\) needs a closure"),
        (Asserting, "cannot run Asserting.*needs a closure"),
        (Counting, "changes 'count'.*self.state"),
        (Wrapping, "'inner' holds a SGD"),
    ],
)
def test_an_optimizer_that_the_shards_could_not_repeat_is_refused_at_once(kind, message):
    with pytest.raises(shoal.ShoalError, match=message):
        shoal.Trainer(model := nn.Linear(1, 1), kind(model.parameters()))
