"""What the examples' models reach with Shoal, and in one plain PyTorch process with the same settings."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.support.tables import print_table
from shoal.checkpoint.listing import find_checkpoint
from shoal.checkpoint.manifest import read_manifest

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.insert(0, str(EXAMPLES))

import deepfm  # noqa: E402
import poetry  # noqa: E402

SMALL_POET = (
    "--encoder-depth 1 --decoder-depth 1 --width 128 --batch-size 64 --rate 3e-3 --epochs 3"
)


def with_shoal(*run):
    with tempfile.TemporaryDirectory() as folder:
        return run_in(folder, *run)


def run_in(folder, example, flags, arguments):
    """The first number that the example prints."""
    command = [sys.executable, "-m", "shoal", "run", *flags.split(), "--dir", folder]
    done = subprocess.run([*command, example.__file__, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return float(re.search(r"[\d.]+", done.stdout)[0])


def plain(model, optimizers, step_fn, training, test, epochs, metric):
    """The metric after each epoch."""
    for _ in range(epochs):
        for batch in training:
            model.zero_grad()
            step_fn(model, batch)[0].backward()
            for optimizer in optimizers:
                optimizer.step()
        metric.reset()
        with torch.no_grad():
            for batch in test:
                metric.update(*step_fn(model, batch)[1:])
        yield metric.compute().item()


def options_of(example, arguments):
    with patch.object(sys, "argv", ["", *arguments]):
        return example.read_options()


def plain_poetry(arguments):
    args = options_of(poetry, arguments)
    characters = poetry.read_dictionary(args.dictionary)
    training, test = (
        DataLoader(pairs, args.batch_size, shuffle=True, collate_fn=poetry.collate)
        for pairs in poetry.read_pairs(args, characters)
    )
    model, optimizer = poetry.build(args, characters)
    metric = poetry.Perplexity()
    return list(plain(model, [optimizer], poetry.step_fn, training, test, args.epochs, metric))[-1]


def plain_deepfm(arguments):
    args = options_of(deepfm, arguments)
    training, test = deepfm.datasets(args)
    known = torch.cat([ids for data in (training, test) for _, ids, _ in data]).unique()
    model = deepfm.build(args)
    model.table = nn.Embedding.from_pretrained(model.table(known).detach(), False, sparse=True)

    def step_fn(model, batch):
        loss, scores, clicked = deepfm.step_fn(
            model, (batch[0], torch.searchsorted(known, batch[1]), batch[2])
        )
        return loss, scores, clicked.long()

    optimizers, metric = deepfm.optimizers(args, model), deepfm.BinaryAUROC()
    return max(plain(model, optimizers, step_fn, training, test, args.epochs, metric))


def convert_criteo(path, to, folder):
    """The example's arguments for the same split in another format."""
    lines, arguments = path.read_text().splitlines(keepends=True), ["--format", to]
    split = len(lines) * 4 // 5
    for name, part in {"data": lines[:split], "test": lines[split:]}.items():
        (text := folder / f"{name}.tsv").write_text("".join(part))
        flags = ["--to", to, "--out", folder / to / name, "--parts", "4"]
        flags += ["--option", f"column_names={json.dumps(deepfm.NAMES)}"]
        command = [sys.executable, "-m", "shoal", "data", "convert", text, *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        arguments += [f"--{name}", folder / to / name]
    return arguments


def spread(aucs):
    return f"{np.mean(aucs):.4f} ({min(aucs):.4f} to {max(aucs):.4f})"


def small_tables(criteo, epochs):
    """Each seed's best AUC, and its table's bytes at the end."""
    rows = []
    for more in ([], ["--min-count", "2", "--small-rows"]):
        found = []
        for seed in range(5):
            flags = [
                "--data",
                criteo,
                f"--epochs={epochs}",
                f"--seed={seed}",
                "--batches-per-step=1",
            ]
            with tempfile.TemporaryDirectory() as folder:
                auc = run_in(folder, deepfm, "", flags + more)
                (size,) = read_manifest(find_checkpoint(Path(folder))).parts[0].tables
            found.append((auc, size.bytes, size.rows))
        aucs, sizes, counts = np.transpose(found)
        rows.append(
            [
                " ".join(more) or "plain",
                spread(aucs),
                f"{counts.mean():,.0f}",
                f"{sizes.mean():,.0f}",
            ]
        )
    print_table([f"--epochs {epochs}, 5 seeds", "Best AUC", "Rows", "Table bytes"], rows)


def report(name, measure, *arguments):
    start = time.monotonic()
    print(f"{name}: {measure(*arguments):.4g} in {time.monotonic() - start:.0f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--poems", help="the path of poems.txt")
    parser.add_argument("--criteo", help="the path of 80,000 rows of Criteo's data")
    parser.add_argument("--small-tables", type=int, metavar="EPOCHS", help="compare only those")
    parser.add_argument("--local-steps", help="compare only those with plain sync, on the poems")
    args = parser.parse_args()
    if not (args.poems or args.criteo):
        parser.error("give --poems, --criteo or both")
    os.environ["OMP_NUM_THREADS"] = "1"
    arguments = ["--data", args.poems, *SMALL_POET.split()]
    if args.poems and args.local_steps:
        for local, rate in product(([], ["--local-steps", args.local_steps]), ("3e-3", "6e-3")):
            flags = [*arguments, "--batches-per-step=2", *(more := [*local, "--rate", rate])]
            report(" ".join(["perplexity, sync", *more]), with_shoal, poetry, "--trainers 2", flags)
    elif args.poems:
        report("perplexity, 2 trainers", with_shoal, poetry, "--trainers 2", arguments)
        report("perplexity, plain PyTorch", plain_poetry, arguments)
    if args.criteo and args.small_tables:
        small_tables(args.criteo, args.small_tables)
    elif args.criteo:
        arguments = ["--data", args.criteo]
        for name, flags, more in [
            ("2 async trainers", "--trainers 2", []),
            ("8 async trainers", "--trainers 8", []),
            ("2 sync trainers", "--trainers 2", ["--batches-per-step", "2"]),
        ]:
            report(f"AUC, {name}", with_shoal, deepfm, f"{flags} --pservers 2", arguments + more)
        with tempfile.TemporaryDirectory() as folder:
            for to in ("parquet", "tfrecord"):
                converted = convert_criteo(Path(args.criteo), to, Path(folder))
                report(f"AUC from {to}", with_shoal, deepfm, "--trainers 2 --pservers 2", converted)
        report("AUC, plain PyTorch", plain_deepfm, arguments)


if __name__ == "__main__":
    main()
