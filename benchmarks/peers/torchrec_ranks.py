"""Peer: TorchRec on 2 gloo ranks, synchronous. Each rank has half of the tables, fused by FBGEMM."""

import torch
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

from benchmarks import workloads as w
from benchmarks.peers import ranks
from benchmarks.peers.fbgemm_alone import dense_step, flattened
from benchmarks.support.common import BAGS, DIM, TABLE_RATE, TABLE_ROWS

NAMES = list(BAGS)


class Clicks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = w.dense_part("tables")
        self.tables = torchrec.EmbeddingBagCollection(
            [torchrec.EmbeddingBagConfig(TABLE_ROWS, DIM, n, feature_names=[n]) for n in NAMES],
            device=torch.device("meta"),
        )

    def forward(self, bags):
        return self.head(self.tables(bags).values().unflatten(1, (-1, DIM)))


def distributed(model):
    _apply_optimizer_in_backward(torch.optim.Adagrad, model.tables.parameters(), {"lr": TABLE_RATE})
    homes = {
        name: sharding_plan.table_wise(number % 2, compute_kernel="fused")
        for number, name in enumerate(NAMES)
    }
    sharder = EmbeddingBagCollectionSharder()
    plan = sharding_plan.construct_module_sharding_plan(model.tables, homes, sharder, 2, 2, "cpu")
    return DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan({"tables": plan}), sharders=[sharder]
    )


def process(rank, args, port):
    ranks.join_gloo(rank, port)
    ranks.kept.append(model := distributed(local := Clicks()))
    data = [
        (torchrec.KeyedJaggedTensor.from_lengths_sync(NAMES, *flattened(bags)), targets)
        for bags, targets in w.batches("tables", rank)
    ]
    return ranks.in_step(dense_step(model, local.head), data, args.seconds)


if __name__ == "__main__":
    ranks.run("torchrec", process, 2)
