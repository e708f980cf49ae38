"""The sync jobs that both sides run. To add one, put a function that returns a `Job` in JOBS.

Both sides run this file, so it can use only what the release has. data.py writes the files it reads.
"""

import hashlib
import json
import os
import signal
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn, optim
from torch.nn.functional import binary_cross_entropy
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

import shoal

FEATURES = ["a", "b", "c", "d"]
COLUMNS = ["id", *FEATURES]
RECORDS, BATCH_SIZE, STEPS_AN_EPOCH = 395, 10, 20  # so an epoch's last step is uneven
SAVE_AT, KILL_AT = 27, 33  # within the second epoch


@dataclass
class Job:
    model: nn.Module
    optimizers: list
    data: object
    trainer: dict = field(default_factory=dict)  # more arguments for Trainer
    fit: dict = field(default_factory=dict)  # and for fit
    epochs: int = 3
    shards: int = 1


def decode_lines(lines):
    rows = torch.tensor([[float(value) for value in line.split()] for line in lines])
    return rows[:, :-1], rows[:, -1].long()


def decode_examples(records):
    columns = shoal.ExampleDecoder()(records)
    inputs = np.column_stack([columns[name] for name in COLUMNS])
    return torch.tensor(inputs, dtype=torch.float32), torch.tensor(columns["label"])


def dataset(name, decode=decode_lines, shuffle=True, **options):
    path = Path("data", name)
    return shoal.Dataset(path, batch_size=BATCH_SIZE, decode=decode, shuffle=shuffle, **options)


def loss(outputs, labels):
    return binary_cross_entropy(outputs, labels.float())


class Dense(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs[:, 1:]).squeeze(1).sigmoid()


def dense():
    model = Dense(
        nn.Linear(4, 160),
        nn.BatchNorm1d(160),
        nn.Dropout(0.2),
        nn.Linear(160, 320),  # large enough to be cut between the shards
        nn.Tanh(),
        nn.Linear(320, 1),
    )
    first = optim.SGD(model[:2].parameters(), lr=0.05, momentum=0.9)
    rest = optim.Adam(model[2:].parameters(), lr=0.003)
    trainer = {
        "scheduler": lr_scheduler.ExponentialLR(rest, 0.8),
        "averaging": shoal.ModelAverage(0.5, 7),
        "gradient_clip_val": 1.0,
    }
    # The average is not in model.safetensors, but validation sees it.
    fit = {"validation": dataset("held-out.txt", shuffle=False)}
    return Job(model, [first, rest], dataset("lines"), trainer, fit, shards=2)


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = shoal.Embedding(4)
        self.names = shoal.Embedding(4, init_std=0.1)
        self.bags = shoal.EmbeddingBag(4, padding_idx=0)
        self.stock = nn.Embedding(5000, 9, sparse=True)
        self.head = nn.Linear(25, 1)

    def forward(self, inputs):
        ids = inputs[:, 0].long()
        parts = [
            self.words(ids * 2**50 - 7),
            self.names(shoal.hash_ids([f"name {number % 37}" for number in ids.tolist()])),
            self.bags(ids[:, None] % torch.arange(2, 6)),
            self.stock(ids * 17 % 5000),
            inputs[:, 1:],
        ]
        return self.head(torch.cat(parts, 1)).squeeze(1).sigmoid()

    def optimizers(self):
        return [
            optim.SparseAdam([self.words.weight, self.stock.weight], lr=0.01),
            optim.SGD(self.names.parameters(), lr=0.5),
            optim.Adagrad(self.bags.parameters(), lr=0.1, initial_accumulator_value=0.1),
            optim.Adam(self.head.parameters(), lr=0.03),
        ]


class History(shoal.Callback):
    """Its state shows a job hook that ran twice, or never."""

    def __init__(self):
        self.ran = []

    def on_train_epoch_start(self, trainer):
        self.ran.append(f"start {trainer.current_epoch} {trainer.global_step}")

    def on_train_epoch_end(self, trainer):
        self.ran.append(f"end {trainer.current_epoch} {trainer.global_step}")
        trainer.log("hooks", len(self.ran))

    def state_dict(self):
        return {"ran": self.ran}

    def load_state_dict(self, state_dict):
        self.ran = state_dict["ran"]


def stock_callbacks():
    return [
        shoal.Logger(6),
        shoal.ModelCheckpoint(every_n_train_steps=12, keep_last=2),
        shoal.ModelCheckpoint(monitor="val_loss", prefix="best", save_top_k=2),
        shoal.EarlyStopping("val_loss", min_delta=10, patience=3),  # stops after the fourth epoch
    ]


def tables():
    model = Tables()
    trainer = {"metrics": {"auc": BinaryAUROC(), "accuracy": BinaryAccuracy()}}
    fit = {
        "validation": dataset("held-out.txt", shuffle=False),
        "callbacks": [History(), *stock_callbacks()],
    }
    return Job(model, model.optimizers(), dataset("lines"), trainer, fit, epochs=6, shards=2)


OPTIMIZERS = [
    optim.SGD,
    partial(optim.SGD, momentum=0.9, dampening=0.1, weight_decay=0.01),
    partial(optim.SGD, momentum=0.9, nesterov=True),
    optim.Adam,
    partial(optim.Adam, betas=(0.8, 0.9), eps=1e-4, weight_decay=0.01),
    partial(optim.Adam, betas=(0.8, 0.9), amsgrad=True),
    partial(optim.Adam, weight_decay=0.1, decoupled_weight_decay=True),
    optim.AdamW,
    partial(optim.AdamW, betas=(0.8, 0.9), amsgrad=True),
    optim.Adagrad,
    partial(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.1, weight_decay=0.01),
    optim.RMSprop,
    partial(optim.RMSprop, momentum=0.9, alpha=0.9, weight_decay=0.01),
    partial(optim.RMSprop, centered=True),
    partial(optim.RMSprop, centered=True, momentum=0.9),
]
ROW_OPTIMIZERS = [
    optim.SGD,
    partial(optim.SparseAdam, betas=(0.8, 0.9), eps=1e-4),
    partial(optim.Adagrad, lr_decay=0.1),
]


class Branches(nn.Module):
    """A layer for each optimizer, with and without `maximize`."""

    def __init__(self):
        super().__init__()
        self.layers, self.tables, self.optimizers = nn.ModuleList(), nn.ModuleList(), []
        for maximize in (False, True):
            for make in OPTIMIZERS:
                self.layers.append(layer := nn.Linear(4, 19))  # no multiple of a SIMD width
                self.optimizers.append(make(layer.parameters(), lr=0.01, maximize=maximize))
            for make in ROW_OPTIMIZERS:
                for table in (shoal.Embedding(19), nn.Embedding(300, 19, sparse=True)):
                    self.tables.append(table)
                    self.optimizers.append(make(table.parameters(), lr=0.01, maximize=maximize))

    def forward(self, inputs):
        outputs = [layer(inputs[:, 1:]) for layer in self.layers]
        outputs += [table(inputs[:, 0].long()) for table in self.tables]
        return torch.stack(outputs).tanh().mean((0, 2)).sigmoid()


def optimizers():
    model = Branches()
    return Job(model, model.optimizers, dataset("lines"))


def reading(data):
    model = Dense(nn.Linear(4, 1))
    return Job(model, [optim.SGD(model.parameters(), lr=0.1)], data)


def reading_table(name):
    return reading(dataset(name, shoal.TableDecoder(COLUMNS, "label")))


def data_loader():
    rows = list(zip(*decode_lines(Path("data/rows.tsv").read_text().splitlines()[1:]), strict=True))
    return reading(DataLoader(rows, batch_size=BATCH_SIZE, shuffle=True))


JOBS = {
    "dense": dense,
    "tables": tables,
    "optimizers": optimizers,
    "lines": lambda: reading(dataset("lines")),
    "gzip": lambda: reading(dataset("rows.txt.gz")),
    "csv": lambda: reading_table("rows.csv"),
    "tsv": lambda: reading_table("rows.tsv"),
    "jsonl": lambda: reading_table("rows.jsonl"),
    "parquet": lambda: reading_table("rows.parquet"),
    "tfrecord": lambda: reading(dataset("tfrecord", decode_examples)),
    "recordio": lambda: reading(dataset("recordio")),
    "data-loader": data_loader,
}


class Interruption(shoal.Callback):
    """Has a checkpoint taken in mid-epoch, and perhaps kills the whole job some steps later."""

    def __init__(self, folder, kill):
        self.folder, self.kill, self.first_step = Path(folder), kill, None

    def on_train_batch_start(self, trainer):
        if self.first_step is None:
            self.first_step = trainer.global_step
        if trainer.global_step == SAVE_AT:
            trainer.save_checkpoint()
        if trainer.global_step == KILL_AT and self.kill:
            while not list(self.folder.glob("checkpoints/saved-*/manifest.json")):
                time.sleep(0.01)
            os.killpg(0, signal.SIGKILL)


def fit(job, folder, kill=False):
    """Returns the job's Result, and the step that this run began with."""
    os.environ["SHOAL_PSERVERS"] = str(job.shards)
    options = {"loss": loss, "mode": "sync", "batches_per_step": 2, "seed": 5} | job.trainer
    trainer = shoal.Trainer(job.model, job.optimizers, dir=folder, **options)
    callbacks = [interruption := Interruption(folder, kill), *job.fit.get("callbacks", ())]
    result = trainer.fit(job.data, max_epochs=job.epochs, **job.fit | {"callbacks": callbacks})
    return result, interruption.first_step


def story(result):
    """All that a job leaves, but for what depends on the clock or on its folder's name."""
    folder = result.model_path.parent
    checkpoints = [path.name for path in (folder / "checkpoints").iterdir()]
    return {
        "sha256": hashlib.sha256(result.model_path.read_bytes()).hexdigest(),
        "end": [result.epochs, result.steps, result.stop_reason],
        "metrics": result.metrics,
        "skipped": [[skip.epoch, skip.records] for skip in result.skipped],
        "best": result.best_path and result.best_path.name,
        "kept": sorted(name for name in checkpoints if not name.startswith("step-")),
        "logs": {
            log.name: [json.loads(line) | {"seconds": 0} for line in log.read_text().splitlines()]
            for log in folder.glob("*.log")
        },
    }


def train(name, folder, epochs=None, kill=False):
    torch.manual_seed(0)
    job = JOBS[name]()
    job.epochs = epochs or job.epochs
    result, first_step = fit(job, folder, kill)
    states = [c.state_dict() for c in job.fit.get("callbacks", ()) if isinstance(c, History)]
    return {"first_step": first_step, "story": story(result) | {"states": states}}


def train_twice(name, folder, first_epochs):
    train(name, folder, first_epochs)
    return train(name, folder)
