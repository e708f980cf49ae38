"""A workload as a Shoal script. It prints the whole job's samples per second, as the peers do."""

import time

import torch
from torch.utils.data import DataLoader

import shoal
from benchmarks import workloads as w
from benchmarks.support import common
from shoal.process.settings import Settings


class Repeated:
    """The peers' ready-made batches, round and round."""

    def __init__(self, workload):
        self.batches = w.batches(workload, 0)

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        return self.batches[index % len(self.batches)]


class Stack(torch.nn.Module):
    def forward(self, rows):
        return torch.stack(list(rows.values()), 1)


def build(workload, sync=False, **options):
    model = w.dense_part(workload)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    if workload == "sparse":
        model = torch.nn.Sequential(table := shoal.Embedding(w.DIM), model)
        optimizer = [optimizer, torch.optim.SparseAdam(table.parameters(), 1e-3)]
    elif workload == "tables":
        bags = {name: shoal.EmbeddingBag(w.DIM, mode="sum") for name in common.BAGS}
        model = torch.nn.Sequential(tables := shoal.EmbeddingCollection(bags), Stack(), model)
        optimizer = [optimizer, torch.optim.Adagrad(tables.parameters(), common.TABLE_RATE)]
    mode = {"mode": "sync", "batches_per_step": 2} if sync else {}
    data = DataLoader(Repeated(workload), batch_size=None, collate_fn=lambda batch: batch)
    return shoal.Trainer(model, optimizer, loss=w.LOSS[workload], **mode, **options), data


def report(workload, seconds, batches, own_batches):
    settings = Settings.load()
    common.report(
        "shoal",
        workload,
        batches / seconds,
        own_share=own_batches / batches,
        token=bool(settings.token),
        checkpoint_interval=settings.checkpoint_interval or "auto",
    )


def main():
    parser = common.parser()
    parser.add_argument("--sync", action="store_true")
    parser.add_argument("--local-steps", type=int)
    args = parser.parse_args()
    trainer, data = build(
        args.workload, args.sync, local_steps=args.local_steps, device=args.device
    )
    batches_a_step = (1 + args.sync) * (args.local_steps or 1)
    model, loss = trainer.model, w.LOSS[args.workload]

    # After the timed span each trainer goes on a little, so that the other never runs alone in its.
    spans, marks, due = [common.WARMUP_S, args.seconds, 1.5], [], 0.0
    for own, (inputs, targets) in enumerate(trainer.batches(data, max_epochs=1000)):
        if (now := time.perf_counter()) >= due and not own % (args.local_steps or 1):
            marks.append((now, trainer.global_step * batches_a_step, own))
            if len(marks) == 3 and trainer.is_global_zero:
                report(args.workload, *(b - a for a, b in zip(*marks[1:], strict=True)))
            if not spans:
                break
            due = now + spans.pop(0)
        loss(model(inputs), targets).backward()
        trainer.step()


if __name__ == "__main__":
    main()
