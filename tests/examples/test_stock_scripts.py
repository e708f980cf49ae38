"""The examples that docs/porting.md shows as changes to a stock script give that script's weights."""

import re
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import RandomSampler, WeightedRandomSampler

from shoal.trainer.batches.loaders import LoaderSource
from tests.support.plain import assert_same
from tests.support.processes import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked_roles")]

WORDS = ["<eos>", *"abcdefghij"]


def stock_script(example):
    """Undo the changes that the page shows."""
    page, ported = (ROOT / "docs/porting.md").read_text(), (ROOT / "examples" / example).read_text()
    lines = re.search(f"examples/{example}.*?```diff\n(.*?)```", page, re.S)[1].splitlines()
    old, new = ([line[1:] for line in lines if not line.startswith(other)] for other in "+-")
    changed = {line.strip() for line in new if line} - {line.strip() for line in old} | {
        "import shoal"
    }
    assert len(changed) <= 5 and "\n".join(new) in ported
    return ported.replace("\n".join(new), "\n".join(old)).replace("import shoal\n", "")


def run(script, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["script", *arguments])
        exec(script, names := {"__doc__": "A script."})
    return names


def run_both(monkeypatch, example, sampler, *arguments):
    """The stock script's sampler repeats the order that the job has drawn."""
    decode, drawn = LoaderSource.decode, []

    def noting(source, keys, seed):
        drawn.extend(keys if source.described.shuffle or source.described.sampler else ())
        return decode(source, keys, seed)

    monkeypatch.setattr(LoaderSource, "decode", noting)
    ported = run((ROOT / "examples" / example).read_text(), *arguments)
    monkeypatch.setattr(sampler, "__iter__", lambda self: (drawn.pop(0) for _ in range(len(self))))
    stock = run(stock_script(example), *arguments)
    assert not drawn and "shoal" not in stock
    return ported, stock


def save_base(folder, words):
    """A GPT-2 of random weights, without dropout, whose size grows with its words."""
    transformers, tokenizers = (
        pytest.importorskip("transformers"),
        pytest.importorskip("tokenizers"),
    )
    pytest.importorskip("peft")
    words_only = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)})
    )
    words_only.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words_only, eos_token="<eos>"
    ).save_pretrained(folder)
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=words, n_embd=32, n_layer=2, n_head=2, **dropouts)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    Path("text.txt").write_text(
        "".join(" ".join(WORDS[1 + n % 7 : 11 - n % 3]) + "\n" for n in range(40))
    )
    return "text.txt", "--model", folder


def test_lora_gives_the_stock_scripts_weights(monkeypatch):
    ported, stock = run_both(monkeypatch, "lora.py", RandomSampler, *save_base("base", 11))
    assert_same(ported["model"], stock["model"])
    weights = ported["model"].state_dict()
    assert {tensor.dtype for name, tensor in weights.items() if "lora_" not in name} == {
        torch.bfloat16
    }
    assert all(tensor.abs().max() > 1e-3 for name, tensor in weights.items() if "lora_B" in name)


def test_loras_checkpoints_do_not_grow_with_its_base(monkeypatch):
    sizes = []
    for words in (11, 50_000):
        monkeypatch.setenv("SHOAL_DIR", f"job-{words}")
        run((ROOT / "examples/lora.py").read_text(), *save_base(f"base-{words}", words))
        last = max(Path(f"job-{words}/checkpoints").iterdir())
        sizes.append(sum(file.stat().st_size for file in last.iterdir()))
    assert sizes[1] == pytest.approx(sizes[0], abs=200)
    assert Path("job-50000/model.safetensors").stat().st_size > 50_000 * 32 * 2 > 20 * sizes[1]


def test_the_lightning_module_gives_lightnings_weights(monkeypatch):
    pytest.importorskip("lightning")
    ported, stock = run_both(monkeypatch, "unbalanced.py", WeightedRandomSampler)
    assert_same(ported["model"], stock["model"])
    ours, theirs = (names["trainer"].callback_metrics["val_f1"] for names in (ported, stock))
    assert ours == pytest.approx(theirs.item()) and ours > 0.7
