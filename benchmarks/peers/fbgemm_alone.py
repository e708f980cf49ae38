"""Peer: one process on 2 threads, whose tables FBGEMM looks up and updates in one fused call."""

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fused

from benchmarks import workloads as w
from benchmarks.support import common


def flattened(bags):
    """All ids, table after table, and each bag's length."""
    lengths = [torch.full([len(ids)], ids.shape[1]) for ids in bags.values()]
    return torch.cat([ids.flatten() for ids in bags.values()]), torch.cat(lengths)


def dense_step(look_up, head):
    """The tables update themselves in the backward pass."""
    optimizer = torch.optim.Adam(head.parameters(), 1e-3, fused=True)

    def step(inputs, targets):
        optimizer.zero_grad()
        w.LOSS["tables"](look_up(inputs), targets).backward()
        optimizer.step()

    return step


def main():
    args = common.parser().parse_args()
    torch.set_num_threads(2)
    table = common.TABLE_ROWS, common.DIM, fused.EmbeddingLocation.HOST, fused.ComputeDevice.CPU
    tables = fused.SplitTableBatchedEmbeddingBagsCodegen(
        [table] * common.FIELDS,
        optimizer=fused.OptimType.EXACT_ADAGRAD,
        learning_rate=common.TABLE_RATE,
    )
    head, data = w.dense_part("tables"), []
    for bags, targets in w.batches("tables", 0):
        ids, lengths = flattened(bags)
        data.append(((ids, torch.cat([torch.zeros(1).long(), lengths.cumsum(0)])), targets))
    step = dense_step(lambda bags: head(tables(*bags).unflatten(1, (-1, common.DIM))), head)
    common.report("fbgemm", args.workload, w.batches_per_second(step, data, args.seconds))


if __name__ == "__main__":
    main()
