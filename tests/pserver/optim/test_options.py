import pytest
import torch

import shoal
from shoal.pserver.optim.options import PackedOptions, rate_share
from shoal.trainer.optim.optimizers import Optimizers
from shoal.update_rules.registry import class_options
from shoal.update_rules.rule import LR


def test_staleness_lowers_every_rate_but_ftrls():
    kinds = torch.optim.Adam, shoal.optim.FTRL, torch.optim.NAdam
    groups = Optimizers(
        [kind([torch.zeros(1, requires_grad=True)], lr=0.5) for kind in kinds]
    ).groups
    options = PackedOptions(groups)
    scaled, plain = options.with_share(b"", rate_share(15, 1000)), options.of(b"")
    assert scaled.kernels[:2, LR] == pytest.approx([0.125, 0.5])
    assert class_options(scaled.classes[2]) == class_options(plain.classes[2]) | {"lr": 0.125}
    assert plain.kernels[0, LR] == 0.5
