"""A user's optimizer, which has an attribute, a state, and a norm over all of its tensors."""

import torch


class Normalized(torch.optim.Optimizer):
    def __init__(self, parameters, lr, decay=0.9):
        super().__init__(parameters, {"lr": lr})
        self.decay = decay

    @torch.no_grad()
    def step(self):
        trained = [(group, p) for group in self.param_groups for p in group["params"]]
        norm = sum(p.grad.square().sum() for _, p in trained).sqrt()
        for group, parameter in trained:
            state = self.state[parameter]
            state["count"] = state.get("count", 0) + 1
            state["mean"] = self.decay * state.get("mean", 0) + parameter.grad / norm
            parameter.sub_(group["lr"] * state["mean"] / state["count"])
