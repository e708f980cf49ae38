"""Compares a trainer's spec with the job's, and says how they differ.

What fixes the batches and tensors may never differ within a stage. The rest may be *tuned*.
"""

from collections.abc import Iterable, Iterator

from shoal.errors import JobMismatchError
from shoal.proto import job_pb2
from shoal.proto.job_pb2 import Spec
from shoal.update_rules.registry import fixed_options, group_state, tunable_options

NEW_JOB = (
    "start a new job with another --job and --dir. It begins where this one is if you first call "
    "shoal.load(model, DIR), with optimizer=[...] to keep the optimizers' state too"
)
_MOST_SHOWN = 5
_OTHER_ITEMS = (
    "the DataLoader's items are not those that the job had (if they should be, seed what makes or "
    "splits the data)"
)

_Facts = Iterable[tuple[str, str]]


def check_same(job: Spec, ours: Spec) -> None:
    if job != ours and (differences := _fixed_differences(job, ours)):
        raise _mismatch(differences, f"Use the job's values to join it, or {NEW_JOB}.")


def check_tuned_alike(job: Spec, ours: Spec) -> None:
    """For trainers that train at the same time."""
    if differences := _differences(_tunable(job), _tunable(ours)):
        remedy = "Use the job's values to join it. To change them, end all of its trainers first."
        raise _mismatch(differences, remedy)


def changes(job: Spec, ours: Spec) -> list[str]:
    """What a job can go on with, but its user should know of."""
    tuned = _differences(_tunable(job), _tunable(ours), "{} is {} here, and was {} in the job")
    return tuned + [_OTHER_ITEMS] * _other_items(job, ours)


def same_stage(earlier: Spec, later: Spec) -> bool:
    """Whether a script's fit goes on from the one before."""
    other_data = _other_items(earlier, later) or earlier.data.files != later.data.files
    return not (other_data or _fixed_differences(earlier, later))


def listed(differences: list[str]) -> str:
    more = len(differences) - _MOST_SHOWN
    return "; ".join(differences[:_MOST_SHOWN]) + (f"; and {more} more" if more > 0 else "")


def _mismatch(differences: list[str], remedy: str) -> JobMismatchError:
    return JobMismatchError(
        f"This trainer's spec differs from the job's: {listed(differences)}. {remedy}"
    )


def _other_items(job: Spec, ours: Spec) -> bool:
    return len({job.data.sample, ours.data.sample} - {0}) > 1


def _fixed_differences(job: Spec, ours: Spec) -> list[str]:
    theirs, mine = list(_fixed(job)), list(_fixed(ours))
    reordered = ["the model's tensors are in another order"] * (theirs != mine)
    return _differences(theirs, mine) or reordered


def _differences(
    job: _Facts, ours: _Facts, form: str = "{0} is {2} in the job and {1} here"
) -> list[str]:
    theirs, mine = dict(job), dict(ours)
    return [
        form.format(name, mine.get(name, "absent"), theirs.get(name, "absent"))
        for name in theirs | mine
        if theirs.get(name) != mine.get(name)
    ]


def _tunable(spec: Spec) -> Iterator[tuple[str, str]]:
    for number, group in enumerate(spec.groups):
        for name, option in sorted(tunable_options(group).items()):
            yield f"{name} of group {number}", repr(option)
    for table in spec.tables:
        yield f"min_count of table {table.name!r}", str(table.min_count or 1)
        for name in ("steps_to_live", "max_rows"):
            yield f"{name} of table {table.name!r}", str(getattr(table, name) or None)


def _fixed(spec: Spec) -> Iterator[tuple[str, str]]:
    yield "mode", "'sync'" if spec.batches_per_step else "'async'"
    if spec.batches_per_step:
        yield "batches_per_step", str(spec.batches_per_step)
        yield "local_steps", str(spec.local_steps or None)
        yield "threads", str(spec.threads)
        yield "compression", repr(spec.compression or None)
    yield "seed", str(spec.seed)
    if spec.record_epochs:
        yield "MasterClient's epochs", str(spec.record_epochs)
    if spec.HasField("averaging"):
        options = (f"{field.name}={value}" for field, value in spec.averaging.ListFields())
        yield "averaging", f"ModelAverage({', '.join(options)})"
    for name in ("format", "sampler", "length", "batch_size", "shuffle", "drop_last"):
        yield name, repr(getattr(spec.data, name))
    for name, value in sorted(spec.data.format_options.items()):
        yield f"format option {name}", value
    yield "the number of files", str(len(spec.data.files))
    if spec.data.watched:
        yield "what the Stream watches", str(list(spec.data.watched))
    for number, group in enumerate(spec.groups):
        yield f"the optimizer of group {number}", group.optimizer
        for name, option in sorted(fixed_options(group).items()):
            yield f"{name} of group {number}", repr(option)
        yield f"the state of group {number}", str(group_state(group))
    for tensor in spec.tensors:
        role = _role(tensor, "as a buffer" if tensor.buffer else "in no optimizer")
        yield f"tensor {tensor.name!r}", f"{tensor.dtype}{list(tensor.shape)} {role}"
    for table in spec.tables:
        form = f"rows of {table.dim} in {table.dtype or 'float32'} with init_std={table.init_std}"
        yield f"table {table.name!r}", f"{form} {_role(table, 'frozen')}"


def _role(held: job_pb2.Tensor | job_pb2.Table, untrained: str) -> str:
    role = f"in group {held.group}" if held.HasField("group") else untrained
    return f"{role}, tied to {list(held.aliases)}" if held.aliases else role
