"""A shard's instances of the optimizers that have no kernel."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from shoal.checkpoint.parts import WEIGHT, Parts, Run
from shoal.proto import job_pb2
from shoal.pserver.dense.blocks import Blocks
from shoal.pserver.optim.kernels import Mask
from shoal.update_rules.allowed import Allowed
from shoal.update_rules.registry import CLASS_STATE, STOCK_PREFIX, is_class
from shoal.update_rules.rule import Floats


class ClassOptimizer:
    """One of the user's optimizers, over those of its tensors that this shard holds."""

    def __init__(
        self, spec: job_pb2.Spec, groups: list[int], blocks: Blocks, parts: Parts, allowed: Allowed
    ) -> None:
        from shoal.update_rules.torch_class import ClassInstance

        self._blocks, self._groups, self.name = blocks, groups, spec.groups[groups[0]].optimizer
        tensors = {n: spec.tensors[blocks.pieces[n].tensor] for n in blocks.trained()}
        held = [[n for n, tensor in tensors.items() if tensor.group == group] for group in groups]
        self._names = {number: tensors[number].name for numbers in held for number in numbers}
        weights = [
            [blocks.fields[n][WEIGHT].reshape(tensors[n].shape) for n in numbers]
            for numbers in held
        ]
        described = [spec.groups[group] for group in groups]
        kind = allowed.find(self.name)
        self._instance = ClassInstance(kind, list(zip(described, weights, strict=True)))
        self._instance.load([parts.fields(name, CLASS_STATE) for name in self._names.values()])

    def update(
        self,
        present: Mask,
        gradients: Floats,
        divisor: float,
        arguments: Mapping[int, str],
        step: int,
    ) -> None:
        blocks = self._blocks
        given = [number for number in self._names if present[blocks.pieces[number].tensor]]
        if given:
            own = [blocks.in_lane(n, gradients) if n in given else None for n in self._names]
            self._instance.step(own, divisor, [arguments[group] for group in self._groups], step)
            # A user's class may move a tensor that has no gradient.
            blocks.steps[given if self.name.startswith(STOCK_PREFIX) else list(self._names)] += 1

    def runs(self) -> Iterator[Run]:
        for name, fields in zip(self._names.values(), self._instance.states(), strict=True):
            yield from (Run(name, field, 0, values) for field, values in fields.items())


def class_optimizers(
    spec: job_pb2.Spec, blocks: Blocks, parts: Parts, allowed: Allowed
) -> list[ClassOptimizer]:
    instances = defaultdict(list)
    for number, group in enumerate(spec.groups):
        if is_class(group):
            instances[group.instance].append(number)
    return [ClassOptimizer(spec, groups, blocks, parts, allowed) for groups in instances.values()]
