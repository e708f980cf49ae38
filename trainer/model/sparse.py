"""Which optimizers take a gradient of single rows, and torch's sparse gradients as such rows."""

import numpy as np
import torch

from shoal.errors import ShoalError
from shoal.proto import job_pb2
from shoal.tensors.rows import Rows
from shoal.trainer.failures import NonFiniteError
from shoal.update_rules.registry import moves_all_rows, rule_of, why_no_rows

_TWO_OPTIMIZERS = (
    "Pass two optimizers, as in [torch.optim.SparseAdam(table.parameters()), "
    "torch.optim.Adam(rest.parameters())]."
)


def takes_only_rows(group: job_pb2.Group) -> bool:
    return bool(rule_of(group).update_row and not rule_of(group).update)


def rows_refusal(name: str, group: job_pb2.Group, *, table: bool) -> ShoalError | None:
    if not (what := why_no_rows(group, table=table)):
        return None
    return ShoalError(
        f"{name!r} has a sparse gradient, which {what} cannot apply; {'Adam, AdamW, ' * table}SparseAdam, "
        f"Adagrad, plain SGD and those of shoal.optim can. {_TWO_OPTIMIZERS}"
    )


def as_rows(name: str, number: int, gradient: torch.Tensor, group: job_pb2.Group) -> Rows | None:
    """None if the gradient must travel whole."""
    if gradient.is_sparse:
        if refusal := rows_refusal(name, group, table=False):
            raise refusal
        if gradient.dim() == 2 and gradient.sparse_dim() == 1 and not moves_all_rows(group):
            gradient = gradient.detach().coalesce().cpu()
            ids, values = gradient.indices()[0], gradient.values()
            rows = Rows(False, number, ids.contiguous().numpy(), values.contiguous().numpy())
            return check_rows(name, rows)
    if takes_only_rows(group):
        raise ShoalError(
            f"{group.optimizer} needs a gradient of single rows, as an embedding with sparse=True "
            f"has, and that of {name!r} is not one. {_TWO_OPTIMIZERS}"
        )
    return None


def check_rows(name: str, rows: Rows) -> Rows:
    if not np.isfinite(rows.values).all():
        raise NonFiniteError(f"the gradient of {name!r} is not finite")
    return rows
