"""`to_torch` gives a model that needs no Shoal."""

import importlib
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import shoal
from tests.support.processes import ROOT

KNOWN = torch.tensor([-(2**63), -7, 0, 3, 2**53, 2**53 + 1, 2**63 - 1])
NO_SHOAL = "import sys; sys.modules['shoal'] = None\n"


def run_without_shoal(script):
    done = subprocess.run([sys.executable, "-c", NO_SHOAL + script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def filled(kind, ids=KNOWN, **options):
    return kind.from_pretrained(torch.randn(len(ids), 2), ids=ids, init_std=0, **options)


def collection():
    shared = filled(shoal.EmbeddingBag, mode="sum", dtype=torch.float16)
    tables = {"rows": filled(shoal.Embedding, padding_idx=3), "weighted": shared, "square": shared}
    return shoal.EmbeddingCollection(tables | {"mean": filled(shoal.EmbeddingBag, padding_idx=0)})


def inputs(count):
    ids, offsets = torch.cat([KNOWN, KNOWN ^ 4]).repeat(count), torch.arange(2 * count) * 5
    bags = {
        "weighted": (ids.clone(), offsets.clone(), ids.float().sin()),
        "square": ids.view(-1, 2).clone(),
    }
    return {"rows": ids, **bags, "mean": (ids.clone(), offsets)}


@pytest.mark.parametrize("count", range(len(KNOWN) + 1))
def test_each_id_finds_its_row_and_any_other_the_stated_one(count):
    table = filled(shoal.Embedding, KNOWN[:count])
    ids = torch.stack([KNOWN, KNOWN ^ 4])
    rows, seen = table(ids), torch.isin(ids, KNOWN[:count])[..., None]
    assert torch.equal(shoal.to_torch(table)(ids), rows)
    mean = rows[0, :count].sum(0) / max(1, count)
    torch.testing.assert_close(shoal.to_torch(table, unseen="mean")(ids), rows.where(seen, mean))


def test_a_collection_is_pickled_and_exported_for_a_process_without_shoal():
    plain = shoal.to_torch(model := nn.Sequential(collection()))
    assert plain[0]["weighted"] is plain[0]["square"]
    torch.testing.assert_close(plain(inputs(2)), model(inputs(2)))
    torch.save((plain, inputs(2), model(inputs(2))), "model.pt")
    torch.export.save(torch.export.export(plain, (inputs(2),)), "model.pt2")
    run_without_shoal(
        "import torch; model, inputs, expected = torch.load('model.pt', weights_only=False)\n"
        "for each in (model, torch.export.load('model.pt2').module()):\n"
        "    torch.testing.assert_close(each(inputs), expected)"
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["deepfm", "collection"])
def test_onnx_runtime_gives_the_same_outputs_for_another_batch_size(kind, monkeypatch):
    pytest.importorskip("onnxscript")
    monkeypatch.syspath_prepend(ROOT / "examples")
    if kind == "deepfm":
        model, ids = importlib.import_module("deepfm").DeepFM(4, [8]), torch.randint(2**62, (9, 26))
        model.table.load_state_dict({"ids": ids.flatten(), "weight": torch.randn(9 * 26, 5)})
        small, large = (torch.randn(2, 13), ids[:2]), (torch.randn(9, 13), ids)
    else:
        model, small, large = nn.Sequential(collection()), (inputs(2),), (inputs(3),)
    shapes = torch.export.ShapesCollection()
    for tensor in torch.utils._pytree.tree_leaves(small):
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    plain = shoal.to_torch(model).eval()
    torch.onnx.export(torch.export.export(plain, small, dynamic_shapes=shapes), f="model.onnx")
    for name, tensors in {"inputs": large, "outputs": model(*large)}.items():
        np.savez(name, *(t.detach() for t in torch.utils._pytree.tree_leaves(tensors)))
    run_without_shoal(
        "sys.modules['torch'] = None; import numpy as np, onnxruntime\n"
        "session = onnxruntime.InferenceSession('model.onnx')\n"
        "names, inputs = [each.name for each in session.get_inputs()], np.load('inputs.npz').values()\n"
        "found = session.run(None, dict(zip(names, inputs, strict=True)))\n"
        "for ours, theirs in zip(found, np.load('outputs.npz').values(), strict=True):\n"
        "    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)"
    )


def test_what_it_would_lose_is_refused():
    model = nn.ModuleDict({"users": shoal.Embedding(2)})
    with pytest.raises(shoal.ShoalError, match="unseen must be"):
        shoal.to_torch(model, unseen="random")
    model["users"].register_forward_hook(print)
    with pytest.raises(shoal.ShoalError, match=r"hooks .* of 'users'"):
        shoal.to_torch(model)
