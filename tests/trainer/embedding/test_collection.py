"""A collection is its tables, in one request."""

import copy
from random import Random

import pyarrow as pa
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import shoal
from shoal.trainer.client.shard_link import ShardLink
from tests.support.reading import opened, saved

pytestmark = pytest.mark.usefixtures("forked_roles")

IDS = torch.arange(4)


class OneByOne(nn.ModuleDict):
    def forward(self, inputs):
        return {name: table(*inputs[name]) for name, table in self.items()}


def random_tables(random):
    tables = {}
    for number in range(24):
        dim, mode = random.choice([1, 3, 16]), random.choice([None, "sum", "mean"])
        options = {"padding_idx": random.choice([None, 2]), "min_count": random.choice([1, 3])}
        options |= {"dtype": torch.float32 if mode else torch.float16, "init_std": 1}
        bag = {"mode": mode, "include_last_offset": random.random() < 0.5}
        table = (
            shoal.EmbeddingBag(dim, **options, **bag) if mode else shoal.Embedding(dim, **options)
        )
        table.requires_grad_(random.random() < 0.9)
        tables[f"t{number}"] = random.choice([table] * 3 + list(tables.values())[-1:])
    return tables


def random_input(table, random):
    ids = torch.tensor(
        random.choices(range(-20, 20), k=random.choice([0, 2, 30])), dtype=torch.long
    )
    if isinstance(table, shoal.Embedding) or random.random() < 0.3:
        return (ids.view(2, len(ids) // 2),)
    offsets = sorted([0, *random.choices(range(len(ids) + 1), k=4)])
    weights = ids.sin() if table.mode == "sum" and random.random() < 0.5 else None
    return ids, torch.tensor(offsets + [len(ids)] * table.include_last_offset), weights


def step_fn(model, batch):
    random = Random(batch)
    outputs = model({name: random_input(table, random) for name, table in model.items()})
    return sum(rows.sin().sum() for rows in outputs.values() if random.random() < 0.8)


@pytest.mark.parametrize(("seed", "transport"), [(1, "auto"), (2, "auto"), (3, "grpc")])
def test_it_equals_the_same_tables_used_one_by_one(seed, transport, monkeypatch):
    monkeypatch.setenv("SHOAL_PSERVERS", str(seed))
    monkeypatch.setenv("SHOAL_TRANSPORT", transport)
    tables = random_tables(Random(seed))
    apart, together = OneByOne(copy.deepcopy(tables)), shoal.EmbeddingCollection(tables)
    for model in (apart, together):
        optimizer = torch.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.1)
        trainer = shoal.Trainer(
            model, optimizer, step_fn=step_fn, mode="sync", batches_per_step=seed
        )
        trainer.fit(DataLoader(range(12), None), max_epochs=1)
    assert sum(len(table.state_dict()["ids"]) for table in tables.values()) > 300
    torch.testing.assert_close(together.state_dict(), apart.state_dict(), rtol=0, atol=1e-5)
    torch.testing.assert_close(step_fn(together, 99), step_fn(apart, 99), rtol=0, atol=1e-4)


def test_a_model_changes_to_it_in_the_middle_of_a_job_and_asks_each_shard_once(monkeypatch):
    def train(kind, steps):
        model = kind({f"t{n}": shoal.Embedding(1 + n % 3, init_std=0) for n in range(600)})
        trainer = shoal.Trainer(model, torch.optim.SGD(model.parameters(), 1), dir="job")
        for ids in trainer.batches(DataLoader(range(99), 99), max_steps=steps):
            sent.clear()
            sum(-rows.sum() for rows in model(dict.fromkeys(model, (ids,))).values()).backward()
            requests = len(sent)
            trainer.step()
        return requests, model["t599"](IDS).unique().tolist()

    monkeypatch.setenv("SHOAL_PSERVERS", "2")
    sent, send = [], ShardLink._send
    monkeypatch.setattr(ShardLink, "_send", lambda *args: (sent.append(1), send(*args)))
    assert train(OneByOne, 1) == (1200, [1])
    assert train(shoal.EmbeddingCollection, 2) == (2, [2])


def test_a_tables_own_forward_and_its_hooks_run():
    class Doubled(shoal.Embedding):
        def forward(self, input):
            return 2 * super().forward(input)

    kinds = {"own": Doubled, "hooked": shoal.Embedding, "plain": shoal.Embedding}
    tables = shoal.EmbeddingCollection(
        {n: kind.from_pretrained([[1.0]]) for n, kind in kinds.items()}
    )
    tables["hooked"].register_forward_hook(lambda table, inputs, rows: 3 * rows)
    outputs = tables(dict.fromkeys(reversed(kinds), torch.tensor(0)))
    assert [(name, rows.item()) for name, rows in outputs.items()] == [
        ("own", 2),
        ("hooked", 3),
        ("plain", 1),
    ]


def test_weights_of_a_bag_get_their_gradient():
    bag, weights = shoal.EmbeddingBag.from_pretrained([[1.0], [5.0]], mode="sum"), torch.ones(1, 2)
    tables = shoal.EmbeddingCollection({"bag": bag})
    tables({"bag": (torch.tensor([[1, 0]]), None, weights.requires_grad_())})["bag"].backward()
    assert weights.grad.tolist() == [[5, 1]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"user": None}, "no ids for its table 'user'"),
        ({"usr": IDS}, "ids for 'usr', which is not in it"),
        ({"user": IDS.float()}, "'user' needs its ids as a tensor of integers"),
        ({"user": (IDS, IDS)}, "'user' takes only ids"),
        ({"user": [1, 2, 3, 4]}, "'user' is given 4 things"),
        ({"seen": IDS}, r"'seen' is given ids of shape \[4\] without offsets"),
        ({"seen": (IDS[None], IDS)}, "'seen' is given ids of shape .* with offsets"),
        ({"seen": (IDS, IDS.float())}, "'seen' needs its offsets as"),
        ({"seen": (IDS, IDS, IDS.float())}, "'seen' takes weights only with mode='sum'"),
        *(
            (
                {"seen": (IDS, torch.tensor(offsets).long())},
                "'seen' is given offsets that do not fit",
            )
            for offsets in ([], [1, 2], [0, 5], [0, 3, 2], [0, -1])
        ),
    ],
)
def test_bad_input_is_refused_by_the_tables_name(change, message):
    tables = shoal.EmbeddingCollection({"user": shoal.Embedding(2), "seen": shoal.EmbeddingBag(2)})
    inputs = {"user": IDS, "seen": (IDS, IDS)} | change
    with pytest.raises(shoal.ShoalError, match=message):
        tables({name: given for name, given in inputs.items() if given is not None})


def test_it_holds_only_tables_under_names_that_a_module_dict_can_have():
    with pytest.raises(shoal.ShoalError, match="'stock' is a torch"):
        shoal.EmbeddingCollection({"stock": nn.Embedding(2, 2)})
    with pytest.raises(shoal.ShoalError, match="cannot be named 'items'"):
        shoal.EmbeddingCollection({"items": shoal.Embedding(2)})


def test_the_decoder_gives_the_same_ids_for_each_form_of_a_column():
    records = [
        {"user": 7, "city": "Oslo", "seen": [1, None], "tags": ["a"], "shop": "b"},
        {"user": None, "city": None, "seen": None, "tags": [], "shop": None},
        {"user": -1, "city": "", "seen": [3], "tags": ["b", "a"], "shop": "a"},
    ]
    a, b, oslo, missing = shoal.hash_ids(["a", "b", "Oslo", ""]).tolist()
    expected = {"user": [7, missing, -1], "city": [oslo, missing, missing]}
    expected |= {
        "seen": ([1, missing, 3], [0, 2, 2]),
        "tags": ([a, b, a], [0, 1, 1]),
        "shop": ([b, a], [0, 1, 1]),
    }
    batch = pa.RecordBatch.from_pylist(records[2:] + records)[1:]
    others = {
        "user": pa.array([7, None, 2**64 - 1], pa.uint64()),
        "city": batch["city"].dictionary_encode(),
    }
    others |= {"seen": batch["seen"].cast(pa.large_list(pa.int8())), "tags": batch["tags"]}
    decode = shoal.IdDecoder(["user", "city"], bags=["seen", "tags", "shop"], separator="|")
    for rows in (records, batch, pa.record_batch(others | {"shop": batch["shop"]})):
        listed = {
            n: v.tolist() if torch.is_tensor(v) else (v[0].tolist(), v[1].tolist())
            for n, v in decode(rows).items()
        }
        assert listed == expected
    assert [each.tolist() for each in decode(records[1:2])["seen"]] == [[], [0]]
    for wrong in (1.5, 2.0**60, [1]):
        with pytest.raises(ValueError, match=r"'user' holds .* not text or exact"):
            decode([records[0] | {"user": wrong}])


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("csv", 'big,gaps,seen\n7,3.0,"[3, 5]"\n18446744073709551615,,[]\n-2,4.0,"[\'a\']"\n'),
        ("csv", 'big,gaps,seen\n7,3,"3,5"\n-1,,\n-2,4,a\n'),
        (
            "jsonl",
            '{"big": "7", "gaps": 3.0, "seen": [3, "5"]}\n{"big": 18446744073709551615}\n'
            '{"big": -2, "gaps": 4, "seen": ["a"]}\n',
        ),
    ],
)
def test_ids_do_not_depend_on_how_a_file_was_saved(format, text, caplog):
    saved("file", text)
    ((found, positions),) = opened("file", format).read(0, 3)
    rows = found.pick(positions)
    ids, (a, missing) = (
        shoal.IdDecoder(["big", "gaps"], ["seen"], separator=",")(rows),
        shoal.hash_ids(["a", ""]),
    )
    assert (ids["big"].tolist(), ids["gaps"].tolist()) == ([7, -1, -2], [3, missing, 4])
    assert [each.tolist() for each in ids["seen"]] == [[3, 5, a], [0, 2, 2]]
    if format == "csv":
        with pytest.raises(shoal.ShoalError, match="'seen' holds text, not lists"):
            shoal.IdDecoder(bags=["seen"])(rows)
    else:
        shoal.IdDecoder(["misspelt"])(rows)
        assert "no record of a batch has the key 'misspelt'" in caplog.text
