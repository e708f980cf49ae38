"""Compares a trainer's spec with the job's, and says how they differ."""

from collections.abc import Iterator

from shoal.errors import JobMismatchError
from shoal.proto import job_pb2

_MOST_SHOWN = 5


def check_same(job: job_pb2.Spec, ours: job_pb2.Spec) -> None:
    if job == ours:
        return
    theirs, mine = dict(_facts(job)), dict(_facts(ours))
    differences = [
        f"{name} is {theirs.get(name, 'absent')} in the job and {mine.get(name, 'absent')} here"
        for name in theirs | mine
        if theirs.get(name) != mine.get(name)
    ] or ["the model's tensors are in another order"]
    more = len(differences) - _MOST_SHOWN
    raise JobMismatchError(
        f"This trainer's spec differs from the job's: {'; '.join(differences[:_MOST_SHOWN])}"
        f"{f'; and {more} more' if more > 0 else ''}. Use the job's values to join it, or start a "
        "new job with another --job and --dir."
    )


def _facts(spec: job_pb2.Spec) -> Iterator[tuple[str, str]]:
    yield "mode", "'sync'" if spec.batches_per_step else "'async'"
    if spec.batches_per_step:
        yield "batches_per_step", str(spec.batches_per_step)
        yield "threads", str(spec.threads)
        yield "compression", repr(spec.compression or None)
    yield "seed", str(spec.seed)
    if spec.record_epochs:
        yield "MasterClient's epochs", str(spec.record_epochs)
    if spec.HasField("averaging"):
        options = (f"{field.name}={value}" for field, value in spec.averaging.ListFields())
        yield "averaging", f"ModelAverage({', '.join(options)})"
    for name in ("format", "length", "batch_size", "shuffle", "drop_last"):
        yield name, repr(getattr(spec.data, name))
    for name, value in sorted(spec.data.format_options.items()):
        yield f"format option {name}", value
    yield "the number of files", str(len(spec.data.files))
    for number, group in enumerate(spec.groups):
        yield f"the optimizer of group {number}", group.optimizer
        for name, option in sorted(group.options.items()):
            yield f"{name} of group {number}", repr(option)
    for tensor in spec.tensors:
        role = _role(tensor, "as a buffer" if tensor.buffer else "in no optimizer")
        yield f"tensor {tensor.name!r}", f"{tensor.dtype}{list(tensor.shape)} {role}"
    for table in spec.tables:
        form = f"rows of {table.dim} with init_std={table.init_std}"
        yield f"table {table.name!r}", f"{form} {_role(table, 'frozen')}"
    for number, file in enumerate(spec.data.files):
        yield f"file {number + 1}", repr(file)


def _role(held: job_pb2.Tensor | job_pb2.Table, untrained: str) -> str:
    role = f"in group {held.group}" if held.HasField("group") else untrained
    return f"{role}, tied to {list(held.aliases)}" if held.aliases else role
