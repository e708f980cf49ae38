"""Tables, bags and stock sparse embeddings against torch, from the same first rows."""

import copy
from random import Random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import shoal

IDS = torch.tensor([0, -1, 1, 2**63 - 1, -(2**63), 2**32, *(n * 7**20 for n in range(-9, 10) if n)])
OPTIMIZERS = [
    lambda ps, r: torch.optim.SGD(ps, r.uniform(0.01, 0.1), maximize=r.random() < 0.3),
    lambda ps, r: torch.optim.Adagrad(
        ps, 0.05, r.choice([0, 0.1]), initial_accumulator_value=r.choice([0, 0.2]), eps=1e-4
    ),
    lambda ps, r: torch.optim.SparseAdam(
        ps, 0.02, (r.uniform(0, 0.9), r.uniform(0.9, 0.999)), 1e-4, maximize=r.random() < 0.3
    ),
    lambda ps, r: shoal.optim.RowWiseAdagrad(
        ps,
        0.05,
        1e-4,
        weight_decay=r.choice([0, 0.1]),
        initial_accumulator_value=r.choice([0, 0.2]),
    ),
    lambda ps, r: shoal.optim.FTRL(
        ps, 0.5, r.choice([0, 0.1]), r.choice([0, 2]), r.uniform(0.1, 1)
    ),
]
pytestmark = [
    pytest.mark.usefixtures("forked_roles"),
    pytest.mark.filterwarnings("ignore:Sparse invariant checks"),
]


class Case:
    """A random module, its optimizer and its batches. Torch's twin numbers IDS from 0."""

    def __init__(self, seed):
        random = Random(seed)
        self.seed, self.kind = seed, ("rows", "sum", "mean", "stock")[seed % 4]
        dim, self.padding = random.choice([1, 3, 16]), random.choice([None, 0, 4])
        options = {"padding_idx": None if self.padding is None else IDS[self.padding].item()}
        bag = {"mode": self.kind, "include_last_offset": random.random() < 0.5}
        twin = {"freeze": False, "padding_idx": self.padding, "sparse": True}
        self.names, self.bag = IDS, self.kind in ("sum", "mean")
        if self.kind == "stock":
            # Its rows lie around the end of a block, which cuts one of them.
            self.ours = nn.Embedding(9000, 3, sparse=True)
            self.twin, self.names = copy.deepcopy(self.ours), torch.arange(len(IDS)) + 5450
        elif self.bag:
            self.ours = shoal.EmbeddingBag(dim, init_std=0.5, **options, **bag)
            self.twin = nn.EmbeddingBag.from_pretrained(self.rows(self.ours), **twin, **bag)
        else:
            self.ours = shoal.Embedding(dim, init_std=0.5, **options)
            self.twin = nn.Embedding.from_pretrained(self.rows(self.ours), **twin)

    def optimizer(self, module):
        return OPTIMIZERS[self.seed // 4 % len(OPTIMIZERS)](module.parameters(), Random(self.seed))

    def rows(self, module):
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            return module.weight.detach()
        return (
            module(IDS, torch.arange(len(IDS) + module.include_last_offset))
            if self.bag
            else module(IDS)
        )

    def loss(self, module, batch):
        """It uses the module up to three times, with repeated ids, empty bags and bare padding."""
        random, total = Random(f"{self.seed} {batch}"), 0
        names = (
            self.names if module is self.ours or self.kind == "stock" else torch.arange(len(IDS))
        )
        for _ in range(random.randrange(4)):
            choices = random.choice([range(len(IDS))] * 3 + [[self.padding or 0]])
            ids = names[random.choices(choices, k=random.choice([0, 2, 30]))]
            if not self.bag:
                out = module(ids.view(2, len(ids) // 2))
            else:
                offsets = sorted([0, *random.choices(range(len(ids) + 1), k=4)])
                offsets += [len(ids)] * module.include_last_offset
                weights = torch.linspace(-1, 2, len(ids)) if self.kind == "sum" else None
                out = module(ids, torch.tensor(offsets), weights)
            total = total + (out.flatten() * torch.linspace(0, 1, out.numel())).sin().sum() / 4
        return total


@pytest.mark.parametrize(
    ("width", "pservers", "transport"), [(None, 1, "auto"), (None, 3, "grpc"), (3, 2, "auto")]
)
def test_random_tables_follow_torch(width, pservers, transport, monkeypatch):
    monkeypatch.setenv("SHOAL_PSERVERS", str(pservers))
    monkeypatch.setenv("SHOAL_TRANSPORT", transport)
    torch.manual_seed(pservers)
    with torch.no_grad():
        cases = [Case(seed) for seed in range(60 * pservers, 60 * pservers + 60)]

    def step_fn(_, batch):
        return sum(case.loss(case.ours, batch) for case in cases)

    mode = {"mode": "sync", "batches_per_step": width} if width else {}
    model = nn.ModuleList(case.ours for case in cases)
    optimizers = [case.optimizer(case.ours) for case in cases]
    for batches in (range(6), range(6, 12)):  # the second job takes over rows and state
        data = DataLoader(batches, None)
        shoal.Trainer(model, optimizers, step_fn=step_fn, **mode).fit(data, max_epochs=1)

    for case in cases:
        optimizer, size = case.optimizer(case.twin), width or 1
        for first in range(0, 12, size):
            optimizer.zero_grad()
            loss = sum(case.loss(case.twin, batch) for batch in range(first, first + size)) / size
            if torch.is_tensor(loss):
                loss.backward()
                optimizer.step()
        ours, theirs = case.rows(case.ours), case.rows(case.twin)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5, msg=f"case {case.seed}")


def test_lazy_optimizers_equal_torch_on_the_touched_rows(monkeypatch, caplog):
    def optimizers(model):
        return [
            torch.optim.Adam(
                [*model[0].parameters(), *model[4].parameters()], 0.1, weight_decay=0.3
            ),
            torch.optim.AdamW(
                model[1].parameters(), 0.1, (0.5, 0.6), weight_decay=0.3, amsgrad=True
            ),
            torch.optim.Adagrad(model[2].parameters(), 0.1, weight_decay=0.3),
            torch.optim.SGD(model[3].parameters(), 0.1, weight_decay=0.3, maximize=True),
        ]

    def loss(model, ids):
        return sum(model[4](table(ids)).sin().sum() for table in model[:4])

    monkeypatch.setenv("SHOAL_PSERVERS", "2")
    torch.manual_seed(0)
    every, batches = torch.arange(12), torch.randint(12, (20, 5))
    ours = nn.ModuleList([*(shoal.Embedding(3, init_std=1) for _ in range(4)), nn.Linear(3, 1)])
    plain = nn.ModuleList(nn.Embedding.from_pretrained(t(every).detach(), False) for t in ours[:4])
    stock = optimizers(plain.append(copy.deepcopy(ours[4])))
    with caplog.at_level("WARNING", "shoal"):
        shoal.Trainer(ours, optimizers(ours), step_fn=loss).fit(
            DataLoader(batches, None), max_epochs=1
        )
    assert caplog.text.count("trains tables lazily") == 1

    for ids in batches:
        plain.zero_grad()
        loss(plain, ids).backward()
        for optimizer, table in zip(stock, plain, strict=False):
            state, untouched = optimizer.state[table.weight], ~torch.isin(every, ids)
            before = {name: t.clone() for name, t in state.items()} | {
                "": table.weight.data.clone()
            }
            optimizer.step()
            for name, tensor in (state | {"": table.weight.data}).items():
                if tensor.dim():
                    tensor[untouched] = before[name][untouched] if name in before else 0
    for table, twin in zip(ours[:4], plain, strict=False):
        torch.testing.assert_close(table(every), twin.weight, rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", [3, 4])
def test_shoals_optimizers_equal_their_classes_on_dense_tensors_and_keep_their_state(
    kind, monkeypatch
):
    def loss(model, batch):
        return sum((parameter * (batch + 1)).sin().sum() for parameter in model[:-1])

    monkeypatch.setenv("SHOAL_PSERVERS", "3")
    torch.manual_seed(0)
    ours = nn.ParameterList(torch.randn(shape) for shape in [(), (5,), (3, 2, 2), (7, 9001), (2,)])
    plain = copy.deepcopy(ours)
    mine, stock = (OPTIMIZERS[kind](model.parameters(), Random(0)) for model in (ours, plain))
    for batches in (range(2), range(2, 4)):
        shoal.Trainer(ours, mine, step_fn=loss).fit(DataLoader(batches, None), max_epochs=1)
    for model, optimizer, batches in ((ours, mine, [4]), (plain, stock, range(5))):
        for batch in batches:
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
    torch.testing.assert_close(list(ours), list(plain), rtol=0, atol=2e-4)


def test_shoals_optimizers_follow_their_formulas():
    rows, wide = nn.Parameter(torch.zeros(2, 2)), nn.Parameter(torch.zeros(2))
    rows.grad, wide.grad = torch.tensor([[1.0, 7.0], [0.0, 0.0]]), torch.tensor([3.0, 0.5])
    (adagrad := shoal.optim.RowWiseAdagrad([rows], 5)).step()
    assert (rows.tolist(), adagrad.state[rows]["sum"].tolist()) == ([[-1, -7], [0, 0]], [25, 0])
    (ftrl := shoal.optim.FTRL([wide], lr=2, l1=1, l2=6, beta=1)).step()
    assert wide.tolist() == [-(3 - 1) / ((1 + 3) / 2 + 6), 0]
    wide.grad[0] = 4
    ftrl.step()
    assert wide.tolist() == pytest.approx(
        [-(3 + 4 + (5 - 3) / 2 * 0.25 - 1) / ((1 + 5) / 2 + 6), 0]
    )


def test_clipping_accumulation_momentum_and_dense_gradients_mixed_with_sparse(monkeypatch):
    monkeypatch.setenv("SHOAL_PSERVERS", "2")
    torch.manual_seed(0)
    stock = [nn.Embedding(9000, 3, sparse=True) for _ in range(2)]
    ours = nn.ModuleList([shoal.Embedding(3, init_std=1), *stock])
    first = [ours[0](torch.arange(9000)), *(module.weight for module in stock)]
    plain = nn.ModuleList(nn.Embedding.from_pretrained(w.detach().clone(), False) for w in first)

    def optimizer(model):
        groups = [{"params": model[:2].parameters()}, {"params": model[2].weight, "momentum": 0.5}]
        return torch.optim.SGD(groups, 0.5)

    def backward(model, batch):
        for ids in (torch.tensor([batch, 5461, 5461]), torch.tensor([batch, 8000 + batch])):
            sum(module(ids).square().sum() for module in model).backward()
        if batch % 3 == 0:
            model[1].weight.sin().mean().backward()

    options = {"mode": "sync", "batches_per_step": 2, "gradient_clip_val": 2}
    trainer = shoal.Trainer(ours, optimizer(ours), **options)
    for batch in trainer.batches(DataLoader(range(8), None), max_epochs=1):
        backward(ours, 77)
        ours.zero_grad()
        backward(ours, batch)
        trainer.step()

    stock_optimizer = optimizer(plain)
    for step in range(4):
        gradients = []
        for batch in (2 * step, 2 * step + 1):
            plain.zero_grad()
            backward(plain, batch)
            nn.utils.clip_grad_norm_(plain.parameters(), 2)
            gradients.append([parameter.grad for parameter in plain.parameters()])
        for parameter, one, other in zip(plain.parameters(), *gradients, strict=True):
            parameter.grad = (one + other) / 2
        stock_optimizer.step()
    for module, twin in zip(ours, plain, strict=True):
        torch.testing.assert_close(module(torch.arange(9000)), twin.weight, rtol=0, atol=1e-5)
