"""The script that the tests' trainers run. Its one argument is a JSON object of options.

In an async job each record has its own weights, one on each shard, to which its gradient adds 1. A
sync job also has a network with dropout and BatchNorm, whose bits show any change in any step.
"""

import json
import math
import os
import signal
import sys
import time
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import torch
from gates import wait_at
from torch import nn

import shoal

# torch.optim imports the compiler only to turn it off, which takes as long as importing torch.
if "torch._dynamo" not in sys.modules:
    torch._dynamo = sys.modules["torch._dynamo"] = SimpleNamespace(disable=lambda f, *_, **__: f)

option = json.loads(sys.argv[1]).get
folder, sync = Path(option("folder")), option("sync")
RECORDS, BATCH_SIZE = 1112, option("batch_size", 16)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.counts = nn.ParameterList(torch.zeros(RECORDS) for _ in range(4))
        if option("tables"):
            self.tally = shoal.Embedding(1, init_std=0)  # counts, as rows
        if option("tables") and sync:
            self.words = shoal.Embedding(8)
            self.bags = shoal.EmbeddingBag(8, padding_idx=0)
            self.stock = nn.Embedding(4000, 9, sparse=True)  # its blocks end within rows
            bounds = {"min_count": 2, "steps_to_live": 9, "max_rows": 400}
            self.bounded = shoal.EmbeddingCollection(
                {
                    "bags": shoal.EmbeddingBag(8, **bounds, dtype=torch.float16),
                    "wide": shoal.Embedding(1, **bounds, dtype=torch.bfloat16),
                }
            )
        if sync:
            self.network = nn.Sequential(
                nn.Linear(8, 160),
                nn.BatchNorm1d(160),
                nn.Dropout(0.2),
                nn.Linear(160, 320),  # more than three blocks
                nn.Tanh(),
                nn.Linear(320, 1),
            )


def decode(lines):
    time.sleep(option("decode_seconds", 0))
    return torch.tensor([int(line) for line in lines])


def wait_at_gates():
    for step in option("gates", ()):
        if trainer.global_step >= step:
            wait_at(folder, step)


def share(records):
    """What undoes a sync step's weighted mean, so that each record still counts 1."""
    if not sync:
        return 1.0
    per_round, total = BATCH_SIZE * option("local_steps", 1), trainer._state.plan.epoch_records
    before_step = (trainer.global_step - trainer.job.epoch_start) * sync * per_round
    before_round = trainer._state.batch_number * BATCH_SIZE // per_round * per_round
    own = min(per_round, total - before_round) if option("local_steps") else len(records)
    return min(sync * per_round, total - before_step) / own


def wait_once(place):
    """The first trainer to get here stands still, for a test to kill it."""
    if place in option("traps", ()) and not list(folder.glob(f"at-{place}.*")):
        (folder / f"at-{place}.{os.getpid()}").touch()
        while not (folder / f"open-{place}").exists():
            time.sleep(0.01)


class History(shoal.Callback):
    """Its state shows a job hook that counted twice, or never."""

    def __init__(self):
        self.ran = []

    def note(self, hook):
        wait_once(f"{hook}-{trainer.current_epoch}")
        self.ran.append(f"{hook} {trainer.current_epoch} {trainer.global_step}")
        time.sleep(option("batch_seconds", 0))

    def on_fit_start(self):
        self.note("fit_start")

    def on_train_epoch_start(self):
        self.note("epoch_start")

    def on_validation_end(self):
        self.note("validation_end")

    def on_train_epoch_end(self):
        self.note("epoch_end")

    def on_fit_end(self):
        self.note("fit_end")

    def state_dict(self):
        return {"ran": self.ran}

    def load_state_dict(self, state_dict):
        self.ran = state_dict["ran"]


def inputs_of(records):
    return torch.sin(records[:, None] * torch.arange(1, 9, device=records.device))


def rows_of(records):
    """Ids that many batches share, and ids that are new at every step."""
    if not option("tables"):
        return 0
    words = model.words(records % 37) + model.words(records + 2000 * trainer.global_step)
    stock = model.stock(records * 3 + 1) + model.stock(records % 3 + 1819)
    bags = model.bags(records[:, None] % torch.arange(2, 6, device=records.device))
    pairs = torch.stack([records // 2, records % 300 + 7 * trainer.global_step], 1)
    bounded = model.bounded({"bags": pairs, "wide": records // 3})
    return words + bags + stock[:, 1:] + bounded["bags"] + bounded["wide"]


def validation_step(model, records):
    if 1000 in records:
        wait_once(f"validation-{trainer.current_epoch}")
    time.sleep(option("batch_seconds", 0) / 4)
    trainer.log("count", model.counts[0][records].mean())
    outputs = model.network(inputs_of(records) + rows_of(records)).squeeze(1) if sync else 0
    loss = (outputs - records / RECORDS).square().mean()
    return (loss, records) if option("metrics") else loss


def step_fn(model, records):
    if not model.training:
        return validation_step(model, records)
    wait_at_gates()
    time.sleep(option("batch_seconds", 0))  # stands for a larger model
    with (folder / "batches").open("a") as file:
        file.write(f"{os.getpid()}\n")
    if option("deadly_record") in records.tolist():
        os.kill(os.getpid(), signal.SIGKILL)
    if option("raising_record") in records.tolist():
        raise ArithmeticError("the model cannot take this record")
    if option("sick") == "raises":
        raise RuntimeError("CUDA error: uncorrectable ECC error")
    if name := option("logs"):
        trainer.log(name, trainer.global_step)
    loss = -share(records) * sum(counts[records].sum() for counts in model.counts)
    if option("tables"):
        loss = loss - share(records) * model.tally(records * 2**50 - 7).sum()
    if sync:
        noise = torch.rand(len(records), 8, device=records.device) / 10
        inputs = inputs_of(records) + noise + rows_of(records)
        loss = loss + (model.network(inputs).squeeze(1) - records / RECORDS).square().mean()
    finite = option("sick") != "nan" and not set(option("nan_records", ())) & set(records.tolist())
    loss = loss if finite else loss * math.nan
    return (loss, records) if option("metrics") else loss


torch.manual_seed(0)
model = Model()
optimizers = [torch.optim.SGD(model.counts.parameters(), lr=1.0)]
if sync:
    optimizers.append(torch.optim.Adam(model.network.parameters(), lr=option("lr", 1e-2)))
if option("tables"):
    optimizers.append(torch.optim.SGD(model.tally.parameters(), lr=1.0))
if option("tables") and sync:
    optimizers.append(torch.optim.SparseAdam([model.words.weight, model.stock.weight], lr=1e-2))
    optimizers.append(torch.optim.Adagrad(model.bags.parameters(), initial_accumulator_value=0.1))
    optimizers.append(shoal.optim.RowWiseAdagrad(model.bounded["bags"].parameters()))
    optimizers.append(shoal.optim.FTRL(model.bounded["wide"].parameters(), l1=1e-4))
reading = {"batch_size": BATCH_SIZE, "decode": decode, "shuffle": option("shuffle", True)}
if stream := option("stream"):
    data = shoal.Stream(stream, **reading, poll_interval=0.1, idle_timeout=option("idle_timeout"))
else:
    data = shoal.Dataset(option("data") or folder / "data", **reading)
extras, history = {}, History()
if option("hooks") and sync:
    extras = {
        "scheduler": [
            torch.optim.lr_scheduler.ExponentialLR(optimizers[1], 0.9),
            torch.optim.lr_scheduler.ReduceLROnPlateau(optimizers[1], patience=0, threshold=0.5),
        ],
        "averaging": shoal.ModelAverage(0.5, 7),
    }
if option("metrics"):
    import torchmetrics

    extras["metrics"] = {"sum": torchmetrics.SumMetric(), "most": torchmetrics.MaxMetric()}
trainer = shoal.Trainer(
    model,
    optimizers,
    step_fn=step_fn,
    mode="sync" if sync else "async",
    batches_per_step=sync,
    local_steps=option("local_steps"),
    max_staleness=option("max_staleness"),
    scale_by_staleness=option("scale_by_staleness", False),
    compression=option("compression"),
    device=option("device"),
    skip_nonfinite=option("skip_nonfinite", False),
    **extras,
)
limits = {"max_epochs": option("epochs", None if stream else 2), "max_steps": option("steps")}
limits["ckpt_path"] = option("ckpt_path")
if (folder / "bad-set-up").exists():
    raise ConnectionError("a download timed out")
if option("hooks"):
    limits["validation"] = shoal.Dataset(
        option("data") or folder / "data", batch_size=64, decode=decode
    )
    limits["callbacks"] = [
        history,
        shoal.Logger(5),
        shoal.ModelCheckpoint(every_n_train_steps=25, keep_last=2),
        shoal.ModelCheckpoint(monitor="val_loss", prefix="best"),
        shoal.EarlyStopping("val_loss", min_delta=1, patience=option("patience", 100)),
    ]
(folder / f"ready.{os.getpid()}").touch()
if option("own_loop"):
    batches = trainer.batches(data, **limits)  # in a variable, so `break` does not close it
    for batch in batches:
        step_fn(model, batch).backward()
        trainer.step()
        if trainer.global_step >= option("break_at", math.inf):
            break
else:
    result = asdict(trainer.fit(data, **limits))
    result |= {
        "zero": trainer.is_global_zero,
        "history": history.ran,
        "counted": sum(c.sum().item() for c in model.counts) / 4,
    }
    (folder / f"result.{os.getpid()}").write_text(json.dumps(result, default=str))
if option("linger"):
    (folder / f"at-end.{os.getpid()}").touch()
    while not (folder / "open-end").exists():
        time.sleep(0.01)
if option("again"):
    batches.close()
    trainer.fit(data, **limits)
