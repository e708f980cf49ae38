"""Predicts clicks with DeepFM, whose tables live on the shards.

    shoal run --trainers 2 --pservers 2 --dir clicks examples/deepfm.py --data criteo.tsv

The data is in Criteo's format: a label, 13 integers and 26 categories, with tabs between them. Any
cell but the label may be empty. It may also be Parquet with those 40 columns, or TFRecord with the
features label, I1 to I13 and C1 to C26. The model is that of Guo et al. (2017), arXiv:1703.04247.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from options import existing_file, parse
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAUROC

import shoal

INTEGERS, CATEGORIES = 13, 26
NAMES = [
    "label",
    *(f"I{n + 1}" for n in range(INTEGERS)),
    *(f"C{n + 1}" for n in range(CATEGORIES)),
]
EXAMPLES = shoal.ExampleDecoder(NAMES, defaults={n: 0 if n[0] == "I" else "" for n in NAMES[1:]})


class DeepFM(nn.Module):
    def __init__(self, dim, widths, **table_options):
        super().__init__()
        # A row is a category's first-order weight and then its vector, so one lookup gets both.
        self.table = shoal.Embedding(1 + dim, **table_options)
        self.linear = nn.Linear(INTEGERS, 1)
        sizes = pairwise([INTEGERS + CATEGORIES * dim, *widths, 1])
        self.deep = nn.Sequential(*[m for a, b in sizes for m in (nn.Linear(a, b), nn.ReLU())][:-1])

    def forward(self, numbers, ids):
        rows = self.table(ids)
        weights, vectors = rows[..., 0], rows[..., 1:]
        first = weights.sum(1) + self.linear(numbers).squeeze(1)
        second = 0.5 * (vectors.sum(1).square() - vectors.square().sum(1)).sum(1)
        return first + second + self.deep(torch.cat([numbers, vectors.flatten(1)], 1)).squeeze(1)


def as_tensors(numbers, categories):
    """From the label and the integers, and from the categories' ids."""
    numbers = torch.from_numpy(numbers.astype(np.float32))
    # Adding the column keeps a value in one column apart from the same value in another.
    ids = categories + torch.arange(CATEGORIES)
    return numbers[:, 1:].clamp(min=0).log1p() / 2 - 1, ids, numbers[:, 0]


def decode_text(lines):
    rows = [line.split("\t") for line in lines]
    for row in rows:
        if len(row) != len(NAMES) or row[0] not in ("0", "1"):
            raise ValueError(f"{row} is not a label of 0 or 1 and {len(NAMES) - 1} more cells")
    numbers, categories = np.hsplit(np.array(rows, object), [1 + INTEGERS])
    return as_tensors(np.where(numbers == "", "0", numbers), shoal.hash_ids(categories))


def decode_parquet(rows):
    if rows.num_columns != len(NAMES) or rows.column(0).null_count:
        raise ValueError(f"a row is not a label and {len(NAMES) - 1} more cells")
    numbers = [column.cast("float64").fill_null(0) for column in rows.columns[: 1 + INTEGERS]]
    ids = [shoal.hash_ids(column.cast("string")) for column in rows.columns[1 + INTEGERS :]]
    return as_tensors(np.stack(numbers, 1), torch.stack(ids, 1))


def decode_tfrecord(records):
    columns = list(EXAMPLES(records).values())
    # Some files have categories as numbers already.
    ids = [
        shoal.hash_ids(c) if c.dtype == object else torch.from_numpy(c)
        for c in columns[1 + INTEGERS :]
    ]
    return as_tensors(np.stack(columns[: 1 + INTEGERS], 1), torch.stack(ids, 1))


DECODERS = {"text": decode_text, "parquet": decode_parquet, "tfrecord": decode_tfrecord}


def step_fn(model, batch):
    numbers, ids, clicked = batch
    logits = model(numbers, ids)
    return binary_cross_entropy_with_logits(logits, clicked), logits.detach().sigmoid(), clicked


def read_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", help="the rows to train on: a file, or with --test a folder, glob or URL too")
    add("--watch", help="instead: a folder, glob or URL whose files are trained as they arrive")
    add(
        "--idle-timeout",
        type=float,
        help="with --watch, end after so many seconds with no new file",
    )
    add("--poll-interval", type=float, default=1, help="with --watch, the seconds between looks")
    add("--format", choices=DECODERS, default="text", help="of both")
    add("--test", help="the rows to test on; by default the last fifth of the data")
    add("--out", type=Path, help="the job's folder under plain python; on a cluster, --dir decides")
    add("--epochs", type=int, default=2, help="the job's total, with --data")
    add("--batch-size", type=int, default=128, help="rows")
    add("--batches-per-step", type=int, help="train in sync mode, with steps of this many batches")
    add(
        "--scale-by-staleness",
        action=argparse.BooleanOptionalAction,
        help="for many async trainers",
    )
    add("--dim", type=int, default=8, help="of a category's vector")
    add("--widths", type=int, nargs="+", default=[128, 64], help="of the deep network's layers")
    add("--rate", type=float, default=1e-3, help="Adam's, for all but the table")
    add("--table-rate", type=float, default=0.1, help="Adagrad's")
    add("--min-count", type=int, default=1, help="sightings before a category gets a row")
    add(
        "--small-rows",
        action=argparse.BooleanOptionalAction,
        help="store float16, and train by RowWiseAdagrad",
    )
    add("--seed", type=int, default=0, help="of the first weights and of the shuffle")
    add("--auc", action=argparse.BooleanOptionalAction, default=True, help="test after each epoch")
    add("--log-every", type=int, default=100, help="steps")
    add("--loss-log", default="loss.log", help="in the job's folder")
    add("--auc-log", default="auc.log", help="in the job's folder")
    add("--save-every", type=int, default=1000, help="steps")
    add("--prefix", default="deepfm", help="of the checkpoints' names")
    add("--keep", type=int, default=3, help="how many of the last checkpoints")
    args = parse(parser)
    if bool(args.data) == bool(args.watch):
        parser.error("give --data or --watch")
    if args.data and not args.test:
        if args.format != "text":
            parser.error(f"--format {args.format} needs --test")
        args.data = Path(args.data)
        existing_file(parser, args, "data")
    return args


def datasets(args):
    """With --test, files of any size are read as they are needed. Without, the data is split in memory."""
    how = {"format": args.format.replace("text", "lines"), "decode": DECODERS[args.format]}
    test = shoal.Dataset(args.test, batch_size=1024, **how) if args.test else None
    how |= {"batch_size": args.batch_size, "shuffle": True}
    if args.watch:
        times = {"poll_interval": args.poll_interval, "idle_timeout": args.idle_timeout}
        return shoal.Stream(args.watch, **how, **times), test
    if test:
        return shoal.Dataset(args.data, **how), test
    try:
        text = args.data.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise SystemExit(
            f"{str(args.data)!r} is not UTF-8 text. Unpack it, or save it as that."
        ) from None
    lines = [line for line in text.split("\n") if line.strip()]
    split = len(lines) * 4 // 5
    if not split:
        raise SystemExit(f"{str(args.data)!r} has too few rows to train and to test on.")
    return (
        DataLoader(lines[:split], args.batch_size, shuffle=True, collate_fn=decode_text),
        DataLoader(lines[split:], 1024, collate_fn=decode_text),
    )


def build(args):
    torch.manual_seed(args.seed)
    dtype = torch.float16 if args.small_rows else torch.float32
    return DeepFM(args.dim, args.widths, min_count=args.min_count, dtype=dtype)


def optimizers(args, model):
    adagrad = shoal.optim.RowWiseAdagrad if args.small_rows else torch.optim.Adagrad
    return [
        # A start above zero keeps a rare category's first gradient from moving it a whole step.
        adagrad(model.table.parameters(), args.table_rate, initial_accumulator_value=1e-3),
        torch.optim.Adam([*model.linear.parameters(), *model.deep.parameters()], args.rate),
    ]


def main():
    args = read_options()
    training, test = datasets(args)
    model = build(args)
    trainer = shoal.Trainer(
        model,
        optimizers(args, model),
        step_fn=step_fn,
        # The exact AUC keeps every score, which is too much for a stream's segments.
        metrics={"auc": BinaryAUROC(thresholds=500 if args.watch else None)},
        mode="sync" if args.batches_per_step else "async",
        batches_per_step=args.batches_per_step,
        scale_by_staleness=bool(args.scale_by_staleness),
        dir=args.out,
        seed=args.seed,
    )
    callbacks = [
        shoal.Logger(args.log_every, loss_file=args.loss_log, validation_file=args.auc_log),
        shoal.ModelCheckpoint(
            every_n_train_steps=args.save_every, prefix=args.prefix, keep_last=args.keep
        ),
    ]
    validation = test if args.auc else None
    if validation is not None:
        callbacks.append(
            best := shoal.ModelCheckpoint(monitor="val_auc", mode="max", prefix="best")
        )
    epochs = None if args.watch else args.epochs
    result = trainer.fit(training, validation=validation, max_epochs=epochs, callbacks=callbacks)
    if trainer.is_global_zero and validation is not None and result.best_path:
        print(f"best test AUC {best.best_model_score:.4f}, at {result.best_path}")


if __name__ == "__main__":
    main()
