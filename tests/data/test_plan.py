import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.data.permutation import derive, permute, scramble
from shoal.data.plan import BatchId, Plan
from shoal.data.sizes import make_plan
from shoal.proto import job_pb2

pytestmark = pytest.mark.pure


def plan_of(records, batch_size, width=0, task_batches=3, run=1, seed=0, **data):
    spec = job_pb2.Spec(
        data=job_pb2.Data(batch_size=batch_size, **data), batches_per_step=width, seed=seed
    )
    return Plan(spec, job_pb2.Plan(records=records, task_batches=task_batches, run_records=run))


def epoch_batches(plan, epoch=0):
    steps = range(epoch * plan.epoch_steps, (epoch + 1) * plan.epoch_steps)
    return [plan.batch_records(batch).tolist() for step in steps for batch in plan.batches_of(step)]


@given(
    records=st.integers(1, 300),
    batch_size=st.integers(1, 40),
    width=st.integers(0, 5),
    task_batches=st.integers(1, 7),
    run=st.integers(1, 9),
    seed=st.integers(0, 2**64 - 1),
    shuffle=st.booleans(),
    drop_last=st.booleans(),
)
def test_an_epoch_holds_each_record_once(records, batch_size, shuffle, drop_last, **sizes):
    plan = plan_of(records, batch_size, shuffle=shuffle, drop_last=drop_last, **sizes)
    batches = epoch_batches(plan, epoch=1)
    flat = [record for batch in batches for record in batch]
    assert len(set(flat)) == len(flat) == records - drop_last * (records % batch_size)
    assert set(flat) <= set(range(records))
    assert all(len(batch) == batch_size for batch in batches[:-1])
    assert shuffle or flat == sorted(flat)
    assert sum(map(plan.size, range(plan.tasks))) == len(batches)
    assert all(
        plan.step_of(b) == step for step in range(plan.epoch_steps) for b in plan.batches_of(step)
    )


@given(st.integers(1, 5000), st.integers(0, 2**64 - 1))
def test_permute_is_a_permutation(size, key):
    assert sorted(permute(np.arange(size), size, key)) == list(range(size))


def test_seeds_and_orders_never_change():
    """A checkpoint's ledger means nothing under another order."""
    assert derive(0, 0) == 0xE220A8397B1DCDAF  # SplitMix64's first output
    assert scramble(np.array([5], np.uint64), 77)[0] == derive(77, 5)
    assert epoch_batches(plan_of(10, 4, run=2, shuffle=True)) == [
        [2, 9, 7, 0],
        [5, 1, 4, 3],
        [8, 6],
    ]
    large = plan_of(10**9, 4, run=64, shuffle=True)
    assert large.batch_records(BatchId(1, 12345, 2)).tolist() == [
        829647311,
        829647316,
        829647312,
        829647317,
    ]


def test_each_epoch_and_seed_has_its_own_order():
    orders = [
        epoch_batches(plan_of(50, 50, seed=s, shuffle=True), e)[0] for s in (0, 1) for e in (0, 1)
    ]
    assert len({tuple(order) for order in orders}) == 4


def test_batches_of_a_large_sorted_dataset_are_mixed():
    records = 20_000_000
    spec = job_pb2.Spec(data=job_pb2.Data(format="lines", batch_size=64, shuffle=True))
    plan = Plan(spec, make_plan(spec, [job_pb2.DataFile(records=records)]))
    labels = plan.task_records(0, 7).reshape(-1, 64) * 10 // records
    assert np.mean([len(set(batch)) for batch in labels.tolist()]) > 9.8
