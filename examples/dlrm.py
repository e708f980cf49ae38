"""Predicts clicks with DLRM. It has a table for each column, and takes histories as bags.

    shoal run --trainers 2 --pservers 2 examples/dlrm.py

With no --data it makes up a shop's log, in which people click on the kind of item that they have seen
before. The model is that of Naumov et al. (2019), arXiv:1906.00091.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from options import parse
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAUROC

import shoal


class DLRM(nn.Module):
    def __init__(self, numbers, categories, histories, dim, **options):
        super().__init__()
        self.tables = shoal.EmbeddingCollection(
            {name: shoal.Embedding(dim, **options) for name in categories}
            | {name: shoal.EmbeddingBag(dim, **options) for name in histories}
        )
        self.bottom = nn.Sequential(nn.Linear(numbers, 64), nn.ReLU(), nn.Linear(64, dim))
        self.pairs = torch.triu_indices(1 + len(self.tables), 1 + len(self.tables), 1).tolist()
        self.top = nn.Sequential(
            nn.Linear(dim + len(self.pairs[0]), 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, inputs):
        numbers, ids = inputs
        dense = self.bottom(numbers.clamp(min=0).log1p())
        vectors = torch.stack([dense, *self.tables(ids).values()], 1)
        products = (vectors @ vectors.transpose(1, 2))[:, *self.pairs]
        return self.top(torch.cat([dense, products], 1)).squeeze(1)


def made_up_log(records):
    """An item's kind is its last digit. Only the history tells which kind a visitor likes."""
    random = np.random.default_rng(0)
    liked, lengths = random.integers(10, size=records), random.integers(1, 9, records)
    kind = np.where(random.random(records) < 0.5, liked, random.integers(10, size=records))
    seen = 10 * random.integers(50, size=lengths.sum()) + liked.repeat(lengths)
    return pa.record_batch(
        {
            "clicked": random.random(records) < np.where(kind == liked, 0.8, 0.1),
            "price": random.lognormal(3, 1, records),
            "visitor": random.zipf(1.2, records).astype(str),
            "item": 10 * random.integers(50, size=records) + kind,
            "seen": pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), seen),
        }
    )


def read_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", help="Parquet, JSON Lines or CSV with a header: a file, folder, glob or URL")
    add("--test", help="records of the same kind to test on")
    add("--label", default="clicked", help="the column of 0 and 1")
    add("--numbers", nargs="+", default=["price"], help="columns")
    add("--categories", nargs="+", default=["visitor", "item"], help="columns of integers or text")
    add("--histories", nargs="*", default=["seen"], help="columns of lists of those")
    add("--separator", help="between the items of a history that is written as text")
    add("--out", type=Path, help="the job's folder under plain python; on a cluster, --dir decides")
    add("--epochs", type=int, default=2, help="the job's total")
    add("--batch-size", type=int, default=256, help="records")
    add("--dim", type=int, default=16, help="of a row")
    add("--min-count", type=int, default=2, help="sightings before an id gets a row")
    add("--max-rows", type=int, default=1_000_000, help="of each table")
    return parse(parser)


def datasets(args):
    columns = shoal.TableDecoder(args.numbers, args.label, missing=0)
    ids = shoal.IdDecoder(args.categories, bags=args.histories, separator=args.separator)

    def decode(records):
        numbers, clicked = columns(records)
        return (numbers, ids(records)), clicked.float()

    if args.data:
        how = {"batch_size": args.batch_size, "decode": decode}
        return shoal.Dataset(args.data, shuffle=True, **how), args.test and shoal.Dataset(
            args.test, **how
        )
    log = made_up_log(50_000)
    return (
        DataLoader(part, args.batch_size, collate_fn=lambda rows: decode(log.take(rows)))
        for part in (range(45_000), range(45_000, 50_000))
    )


def main():
    args = read_options()
    training, test = datasets(args)
    torch.manual_seed(0)
    small = {"min_count": args.min_count, "max_rows": args.max_rows, "dtype": torch.float16}
    model = DLRM(len(args.numbers), args.categories, args.histories, args.dim, **small)
    optimizers = [
        shoal.optim.RowWiseAdagrad(model.tables.parameters(), 0.1),
        torch.optim.Adam([*model.bottom.parameters(), *model.top.parameters()], 3e-3),
    ]
    trainer = shoal.Trainer(
        model, optimizers, loss=nn.BCEWithLogitsLoss(), metrics={"auc": BinaryAUROC()}, dir=args.out
    )
    result = trainer.fit(training, validation=test, max_epochs=args.epochs)
    if trainer.is_global_zero and test:
        print(f"test AUC {result.metrics['val_auc']:.4f}")


if __name__ == "__main__":
    main()
