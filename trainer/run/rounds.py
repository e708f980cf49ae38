"""A round of local steps, whose batches become one push."""

from shoal.data.plan import BatchId, Plan
from shoal.job.means import add_to_sums
from shoal.lane.headers import Push
from shoal.trainer.options import MOST_WEIGHT


class Round:
    def __init__(self, id: BatchId, plan: Plan) -> None:
        self.id, self.batches = id, plan.local_batches(id)
        self._pushes: list[Push] = []

    def add(self, push: Push) -> Push | None:
        """After the last batch, the round's own push, which has no tensors yet."""
        self._pushes.append(push)
        if len(self._pushes) < len(self.batches):
            return None
        whole, sums = Push(*self.id, 0, push.present), dict[str, list[float]]()
        for each in self._pushes:
            whole.records += each.records
            whole.weight = min(MOST_WEIGHT, whole.weight + each.weight)
            whole.skips += each.skips
            whole.scores += each.scores
            add_to_sums(sums, each.metrics, each.weight or each.records)
        whole.metrics = {name: total / weight for name, (total, weight) in sums.items() if weight}
        whole.shares = {
            name: sums[name][1] / (whole.weight or whole.records) for name in whole.metrics
        }
        return whole
