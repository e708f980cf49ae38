"""Which optimizers take a gradient of single rows, and torch's sparse gradients as such rows."""

import math

import numpy as np
import torch

from shoal.errors import ShoalError
from shoal.job.spec import ROW_RULES
from shoal.proto import job_pb2
from shoal.tensors.rows import Rows
from shoal.trainer.failures import NonFiniteError

_TWO_OPTIMIZERS = (
    "Pass two optimizers, as in [torch.optim.SparseAdam(table.parameters()), "
    "torch.optim.Adam(rest.parameters())]."
)


def rows_refusal(name: str, group: job_pb2.Group, *, table: bool) -> ShoalError | None:
    if group.optimizer not in ROW_RULES:
        what = group.optimizer
    elif group.options["weight_decay"]:
        what = f"{group.optimizer} with weight_decay"
    elif table and group.options.get("momentum"):
        what = "SGD with momentum"
    else:
        return None
    return ShoalError(
        f"{name!r} has a sparse gradient, which {what} cannot apply; SparseAdam, Adagrad and plain "
        f"SGD can. {_TWO_OPTIMIZERS}"
    )


def as_rows(name: str, number: int, gradient: torch.Tensor, group: job_pb2.Group) -> Rows | None:
    """None if the gradient must travel whole."""
    if gradient.is_sparse:
        if refusal := rows_refusal(name, group, table=False):
            raise refusal
        # Momentum moves rows that the batch has not touched.
        if gradient.dim() == 2 and gradient.sparse_dim() == 1 and not group.options.get("momentum"):
            gradient = gradient.detach().coalesce().cpu()
            ids, values = gradient.indices()[0], gradient.values()
            rows = Rows(False, number, ids.contiguous().numpy(), values.contiguous().numpy())
            return check_rows(name, rows)
    if group.optimizer == "SparseAdam":
        raise ShoalError(
            f"SparseAdam needs a gradient of single rows, as an embedding with sparse=True has, "
            f"and that of {name!r} is not one. {_TWO_OPTIMIZERS}"
        )
    return None


def check_rows(name: str, rows: Rows) -> Rows:
    if (
        not math.isfinite(torch.from_numpy(rows.values).sum())
        and not np.isfinite(rows.values).all()
    ):
        raise NonFiniteError(f"the gradient of {name!r} is not finite")
    return rows
