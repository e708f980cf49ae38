"""A parameter server and its trainer as a careful PyTorch user writes them, without the transport.

One round trip a batch for dense tensors (one flat buffer, fused Adam), one more to pull table rows.
"""

import threading

import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks import workloads as w


class Server:
    def __init__(self, workload):
        torch.set_num_threads(1)
        self.lock = threading.Lock()
        self.flat = parameters_to_vector(w.dense_part(workload).parameters()).detach()
        self.adam = torch.optim.Adam([self.flat], 1e-3, fused=True)
        if workload == "sparse":
            self.table = w.table().weight
            self.sparse_adam = torch.optim.SparseAdam([self.table], 1e-3)

    def rows(self, ids):
        return self.table.detach()[torch.as_tensor(ids)].numpy()

    def push(self, gradient, ids=None, row_gradients=None):
        with self.lock:
            self.flat.grad = torch.as_tensor(gradient)
            self.adam.step()
            if ids is not None:
                self.table.grad = torch.sparse_coo_tensor(
                    torch.as_tensor(ids)[None],
                    torch.as_tensor(row_gradients),
                    self.table.shape,
                    is_coalesced=True,
                    check_invariants=False,
                )
                self.sparse_adam.step()
        return self.flat.numpy()


def train(workload, seed, seconds, pull_rows, push):
    """pull_rows and push take and return tensors, and carry them to the Server."""
    torch.set_num_threads(1)
    model, loss = w.dense_part(workload), w.LOSS[workload]

    def step(inputs, targets):
        model.zero_grad()
        if workload == "sparse":
            ids, inverse = inputs.unique(return_inverse=True)
            rows = pull_rows(ids).requires_grad_()
            inputs = torch.nn.functional.embedding(inverse, rows)
        loss(model(inputs), targets).backward()
        gradient = parameters_to_vector(p.grad for p in model.parameters())
        sparse = (ids, rows.grad) if workload == "sparse" else ()
        vector_to_parameters(push(gradient, *sparse), model.parameters())

    return w.batches_per_second(step, w.batches(workload, seed), seconds)
