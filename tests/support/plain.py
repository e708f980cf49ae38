"""Training by torch alone, to compare with."""

import torch


def train_plainly(model, optimizers, step_fn, batches):
    for batch in batches:
        model.zero_grad()
        step_fn(model, batch).backward()
        for optimizer in optimizers:
            optimizer.step()


def assert_same(model, reference):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-5)
