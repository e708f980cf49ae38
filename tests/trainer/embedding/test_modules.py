"""Tables outside a job, after one, and given bad input."""

import copy
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import shoal
from shoal.trainer.client.shard_link import ShardLink

pytestmark = pytest.mark.usefixtures("forked_roles")

IDS = torch.tensor([5, -5, 2**63 - 1, -(2**63), 5])


def test_the_hash_of_strings_never_changes():
    expected = [
        -1180315476239565153,
        3689423957041087016,
        -2662934957191380100,
        7668638091774597618,
    ]
    strings = ["", "a", "68fd1e64", "詩\0"]
    assert shoal.hash_ids(strings).tolist() == expected
    sliced = pa.array(["x", *strings])[1:]
    same = [sliced, pa.chunked_array([sliced[:1], sliced[1:]]), sliced.dictionary_encode()]
    same += [[s.encode() for s in strings], [None, *strings[1:]], np.array(strings, object)]
    assert [shoal.hash_ids(form).tolist() for form in same] == [expected] * 6
    assert shoal.hash_ids([strings[:2], strings[2:]]).tolist() == [expected[:2], expected[2:]]
    assert (shoal.hash_ids("a").item(), shoal.hash_ids([]).shape) == (expected[1], (0,))
    assert len(shoal.hash_ids(list(map(str, range(100_000)))).unique()) == 100_000


def test_first_values_are_normal_and_depend_on_the_seed_and_the_id_alone():
    torch.manual_seed(0)
    table, other = shoal.Embedding(20, init_std=2), shoal.Embedding(20, init_std=2)
    rows = table(torch.arange(5000)).detach()
    assert torch.equal(table(torch.tensor([[77, 3]], dtype=torch.int32))[0], rows[[77, 3]])
    quantiles = rows.quantile(torch.tensor([0.023, 0.159, 0.5, 0.841, 0.977]))
    torch.testing.assert_close(quantiles, torch.tensor([-4.0, -2, 0, 2, 4]), rtol=0, atol=0.05)
    both = torch.cat([rows[1:], rows[:-1], other(torch.arange(4999)).detach()], 1)
    assert (both.T.corrcoef() - torch.eye(60)).abs().max() < 0.07
    assert not len(table.state_dict()["ids"])


def test_unsigned_ids_keep_their_bits():
    table = shoal.Embedding(2, padding_idx=2**64 - 2)
    unsigned = torch.tensor([7, 2**64 - 1, 2**64 - 2], dtype=torch.uint64)
    assert (
        torch.equal(table(unsigned), table(torch.tensor([7, -1, -2])))
        and not table(unsigned)[2].any()
    )
    for dtype, most in ((torch.uint16, 2**16 - 1), (torch.uint32, 2**32 - 1)):
        assert torch.equal(table(torch.tensor(most, dtype=dtype)), table(torch.tensor(most)))
    pretrained = shoal.Embedding.from_pretrained(torch.eye(3), ids=unsigned)
    assert torch.equal(pretrained(unsigned), torch.eye(3))


@pytest.mark.parametrize(
    "initialize",
    [
        *(nn.init.zeros_, nn.init.normal_, nn.init.uniform_, nn.init.trunc_normal_),
        *(nn.init.xavier_uniform_, nn.init.kaiming_normal_, nn.init.orthogonal_),
        lambda weight: nn.init.constant_(weight.data, 1),
        lambda weight: weight.data.normal_(0, 0.02),
    ],
)
def test_initializing_the_placeholder_is_refused(initialize):
    table = shoal.Embedding(2)
    for each in (table, copy.deepcopy(table), pickle.loads(pickle.dumps(table)), table.double()):
        with pytest.raises(shoal.ShoalError, match="init_std="):
            initialize(each.weight)


def test_an_edit_keeps_the_optimizer_state_of_the_rows_that_stay():
    table = shoal.Embedding(1, init_std=0)
    optimizer = torch.optim.Adagrad(table.parameters(), 1, initial_accumulator_value=3)
    trainer = shoal.Trainer(table, optimizer, step_fn=lambda table, ids: -table(ids).sum())
    trainer.fit(DataLoader([0, 1], 2), max_epochs=5)
    table.load_state_dict({"ids": torch.tensor([0, 2]), "weight": torch.tensor([[10.0], [20.0]])})
    trainer.fit(DataLoader([0, 1, 2], 3), max_epochs=1)
    assert table(torch.arange(3))[:, 0].tolist() == pytest.approx([10 + 1 / 3, 0.5, 20.5])


def test_a_model_average_covers_the_rest_of_the_model():
    model = nn.ModuleList(
        [table := shoal.Embedding(1, init_std=0), nn.ParameterList([torch.zeros(1)])]
    )
    trainer = adding(
        model, lambda ids: table(ids) + model[1][0], averaging=shoal.ModelAverage(1), dir="job"
    )
    trainer.fit(data := DataLoader([0]), max_epochs=3)
    assert trainer.validate(data) == {"val_loss": -(3 + 2)}
    shoal.load(model, "job", averaged=True)
    assert (table(torch.tensor(0)).item(), model[1][0].item()) == (3, 2)


def test_pretrained_vectors_and_state_dicts():
    vectors = torch.arange(8.0).view(4, 2)
    table = shoal.Embedding.from_pretrained(vectors, ids=IDS[:4])
    assert not table.weight.requires_grad
    (loaded := shoal.Embedding(2)).load_state_dict(table.state_dict())
    every = torch.cat([IDS, torch.tensor([99])])
    for twin in (loaded, copy.deepcopy(table), pickle.loads(pickle.dumps(table))):
        assert torch.equal(twin(every), table(every))
    assert torch.equal(table(IDS), vectors[[0, 1, 2, 3, 0]])
    loaded.load_state_dict(nn.Embedding.from_pretrained(vectors).state_dict())
    assert torch.equal(loaded(torch.arange(4)), vectors)
    assert shoal.EmbeddingBag(2)(torch.zeros(3, 0, dtype=torch.int64)).tolist() == [[0, 0]] * 3


def adding(model, table, **options):
    """Each use of an id adds 1 to its row."""
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    return shoal.Trainer(model, optimizer, step_fn=lambda _, ids: -table(ids).sum(), **options)


def test_a_trained_table_predicts_without_a_cluster(monkeypatch):
    monkeypatch.setenv("SHOAL_PSERVERS", "2")
    table = shoal.Embedding(2, init_std=0)
    model = nn.ModuleDict({"users": table, "again": table})
    unseen = DataLoader(torch.arange(100, 200), 50)
    adding(model, table, dir="job").fit(DataLoader(IDS, 2), max_epochs=2, validation=unseen)
    expected = [[4, 4], [2, 2], [2, 2], [2, 2], [4, 4]]

    stored = load_file("job/model.safetensors")
    assert sorted(stored["again.ids"].tolist()) == sorted(IDS[:4].tolist())
    for path in ("job", "job/model.safetensors"):
        fresh = nn.ModuleDict({"users": shoal.Embedding(2), "again": shoal.Embedding(2)})
        assert shoal.load(fresh, path) == 6
        assert fresh["users"](IDS).tolist() == fresh["again"](IDS).tolist() == expected
    with pytest.raises(shoal.ShoalError, match=r"Misshapen: 'users\.weight'"):
        shoal.load(nn.ModuleDict({"users": shoal.Embedding(3)}), "job", strict=False)
    script = (
        "import shoal, torch; model = torch.nn.ModuleDict({'users': shoal.Embedding(2)});"
        "shoal.load(model, 'job', strict=False); print(model.users(torch.tensor(5)).tolist());"
        "print('/rows-0.' in open('/proc/self/maps').read())"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[4.0, 4.0]", "True"], done.stderr
    shutil.rmtree("job")
    assert table(IDS).tolist() == expected


def test_a_renamed_table_keeps_its_ids_and_a_subclass_its_own_tensors():
    class Scaled(shoal.Embedding):
        def __init__(self):
            super().__init__(2)
            self.register_buffer("scale", torch.rand(()))

    old, new = nn.ModuleDict({"old": Scaled()}), nn.ModuleDict({"new": Scaled()})
    old.old.load_state_dict({"ids": IDS[:4], "weight": torch.ones(4, 2), "scale": torch.tensor(7)})
    torch.save(old.state_dict(), "file")
    shoal.load(new, "file", rename={"old.weight": "new.weight", "old.scale": "new.scale"})
    assert (new.new(IDS).unique().tolist(), new.new.scale) == ([1], 7)


def test_a_table_thaws_in_a_job_and_is_frozen_for_the_next():
    table = shoal.Embedding.from_pretrained(torch.zeros(1, 1))
    table = pickle.loads(pickle.dumps(table))
    trainer = shoal.Trainer(table, torch.optim.Adagrad(table.parameters(), 1, 0, 0, 3))
    for thawed in (True, False):
        for ids in trainer.batches(DataLoader([0, 0]), max_epochs=1):
            table.requires_grad_(thawed and trainer.global_step == 1)
            if table.weight.requires_grad:
                (-4 * table(ids)).backward()
                table.weight.grad /= 4
            trainer.step()
        assert table(torch.tensor(0)).item() == 0.5


def test_a_batch_whose_lookup_failed_counts_for_nothing(monkeypatch):
    def fail_once(shards, rows):
        monkeypatch.setattr(ShardLink, "look_up", look_up)
        shards._lanes[0].close()
        look_up(shards, rows)

    table, look_up, seen = shoal.Embedding(1, init_std=0), ShardLink.look_up, []
    trainer = adding(table, table, mode="sync", batches_per_step=1)
    for ids in trainer.batches(DataLoader([0] * 4), max_epochs=1):
        if len(seen) == 2:
            monkeypatch.setattr(ShardLink, "look_up", fail_once)
        seen.append((row := table(ids)).item())
        trainer.should_stop = seen[-1] != trainer.global_step
        (-row).backward()
        trainer.step()
    assert (seen, table(torch.tensor(0)).item()) == ([0, 1, 0, 2, 3], 4)


def test_a_loss_that_uses_the_placeholder_is_refused():
    table = shoal.Embedding(2)
    with pytest.raises(shoal.ShoalError, match="only a placeholder"):
        adding(table, lambda ids: table(ids) + table.weight.sum()).fit(
            DataLoader(IDS), max_epochs=1
        )


def test_only_distinct_ids_and_touched_rows_travel(monkeypatch):
    monkeypatch.setenv("SHOAL_PSERVERS", "2")
    sent, send, received, receive = [], ShardLink._send, [], ShardLink._receive

    def spy_on_send(shards, slot, request, rows, lent):
        present = request.push.present if request.push else b""
        sent.append((slot, present, [(r.table, r.ids.tolist(), r.values.shape[1]) for r in rows]))
        send(shards, slot, request, rows, lent)

    def spy_on_receive(shards, *arguments):
        received.append(reply := receive(shards, *arguments))
        return reply

    monkeypatch.setattr(ShardLink, "_send", spy_on_send)
    monkeypatch.setattr(ShardLink, "_receive", spy_on_receive)
    model = nn.ModuleList([shoal.Embedding(2), nn.Embedding(100_000, 4, sparse=True)])
    trainer = shoal.Trainer(model, torch.optim.Adagrad(model.parameters()))
    for ids in trainer.batches(DataLoader(torch.tensor([3, 3, 3]), 3), max_epochs=1):
        sent.clear(), received.clear()
        (model[0](ids).sum() + model[1](ids).sum()).backward()
        trainer.step()
        assert sent == [
            (1, b"", [(True, [3], 0)]),
            (0, b"\0", [(False, [3], 4), (True, [], 2)]),
            (1, b"\0", [(False, [], 4), (True, [3], 2)]),
        ]
        assert [[rows.count for rows in reply.rows] for reply in received] == [[], [1], [0]]


def test_a_table_in_a_job_cannot_be_copied_and_after_a_failure_says_what_it_lacks():
    table = shoal.Embedding(2)
    trainer = adding(table, table, dir="job")
    with pytest.raises(shoal.ShoalError, match="gradient of 'weight' is not finite"):
        for ids in trainer.batches(DataLoader(IDS), max_epochs=1):
            for copying in (table.state_dict, lambda: copy.deepcopy(table)):
                with pytest.raises(shoal.ShoalError, match="on the shards"):
                    copying()
            (table(ids).sum() / (1 - trainer.global_step)).backward()
            trainer.step()
    with pytest.raises(shoal.ShoalError, match="lacks the table's trained rows"):
        table(IDS)


@pytest.mark.parametrize(
    ("module", "kind", "message"),
    [
        (nn.Embedding(9, 2, sparse=True), torch.optim.Adam, "Adam cannot apply.*two optimizers"),
        (nn.Embedding(9, 2), torch.optim.SparseAdam, "SparseAdam needs.*two optimizers"),
    ],
)
def test_a_gradient_that_torch_would_refuse_is_refused(module, kind, message):
    trainer = shoal.Trainer(module, kind(module.parameters()), step_fn=lambda m, ids: m(ids).sum())
    with pytest.raises(shoal.ShoalError, match=message):
        trainer.fit(DataLoader(torch.arange(9)), max_epochs=1)


def with_optimizer(kind, **options):
    table = shoal.Embedding(2)
    return shoal.Trainer(table, kind(table.parameters(), **options))


def tied():
    model = nn.ModuleList([shoal.Embedding(2), shoal.EmbeddingBag(2)])
    model[1].weight = model[0].weight
    return adding(model, model[0])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: shoal.Embedding(2)(torch.tensor([1.0])), "integers, not torch.float32"),
        (lambda: shoal.EmbeddingBag(2)(["a"]), "use shoal.hash_ids"),
        (lambda: shoal.Embedding(0), "embedding_dim must be"),
        (lambda: shoal.EmbeddingBag(2, mode="max"), "'sum' or 'mean'"),
        (lambda: shoal.Embedding.from_pretrained(torch.ones(5, 2), ids=IDS), "id 5 twice"),
        (lambda: shoal.Embedding.from_pretrained(torch.ones(4, 2), ids=IDS), "each of its 4 rows"),
        (lambda: shoal.hash_ids([1, 2]), "takes strings or bytes"),
        (lambda: shoal.hash_ids(pa.array([1, 2])), "takes strings or bytes"),
        (lambda: shoal.hash_ids([["a"], ["b", "c"]]), "rows of one length"),
        (lambda: with_optimizer(torch.optim.RMSprop), "RMSprop cannot apply.*SparseAdam\\(table"),
        (lambda: with_optimizer(torch.optim.SGD, momentum=0.9), "with momentum"),
        (lambda: shoal.Embedding(2, min_count=0), "min_count must be"),
        (lambda: shoal.EmbeddingBag(2, steps_to_live=1.5), "steps_to_live must be"),
        (lambda: shoal.Embedding(2, max_rows=0), "max_rows must be"),
        (lambda: shoal.Embedding(2, dtype=torch.float64), "dtype must be one of"),
        (
            lambda: adding(t := shoal.Embedding(2, init_std=1e5, dtype=torch.half), t),
            "'weight'.*beyond",
        ),
        (lambda: shoal.Embedding.from_pretrained([[7e4]], dtype=torch.half), "beyond float16"),
        (lambda: shoal.optim.FTRL([torch.ones(1)], l1=-1), "l1 must be"),
        (tied, "use the same module"),
    ],
)
def test_bad_input_is_refused(action, message):
    with pytest.raises(shoal.ShoalError, match=message):
        action()
    assert not list(Path().iterdir())


def test_open_files_do_not_grow_with_tables_times_shards(forked_roles, monkeypatch):
    monkeypatch.setenv("SHOAL_PSERVERS", "2")
    model = torch.nn.ModuleList(shoal.Embedding(4) for _ in range(10))
    optimizer = torch.optim.SparseAdam(model.parameters())
    trainer = shoal.Trainer(
        model, optimizer, step_fn=lambda model, ids: sum(t(ids).sum() for t in model), dir="job"
    )
    trainer.fit(torch.utils.data.DataLoader(torch.arange(64), 32), max_epochs=1)
    held = [file for file in psutil.Process().open_files() if os.getcwd() in file.path]
    assert len([file for file in held if file.path.endswith(".safetensors")]) == 2


def test_a_table_is_refused_where_shards_cannot_grow_it(monkeypatch):
    table = shoal.Embedding(4)
    optimizer = torch.optim.SparseAdam(table.parameters())
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(shoal.ShoalError, match="only on Linux"):
        shoal.Trainer(table, optimizer)
