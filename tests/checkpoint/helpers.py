"""Training, saving and comparing, as several of these tests do it."""

import os

import torch
from support.models import Stack, batch, loss_of
from torch import nn
from torch.testing import assert_close

from composable_fsdp import full_state_dict, fully_shard, load_checkpoint, save_checkpoint
from composable_fsdp._checkpoint import manifest


class Transposing(nn.Linear):
    """Its state dict has a name and a layout of its own."""

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}kernel"] = state.pop(f"{prefix}weight").t()

    def _load_from_state_dict(self, state, prefix, *args):
        state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").t()
        super()._load_from_state_dict(state, prefix, *args)


def whole(value):
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if hasattr(value, "full_tensor") else value).detach().clone()
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items() if item is not None}
    return [whole(item) for item in value if item is not None] if isinstance(value, list) else value


def everything(model, optimizer):
    state = {name: optimizer.state[p] for name, p in model.named_parameters() if p in optimizer.state}
    return dict(full_state_dict(model, rank0_only=False)), whole(state)


def same(first, second):
    assert_close(first, second, rtol=0, atol=0)


def train(model, optimizer, steps=2, width=6, dtype=torch.float32):
    def closure():
        optimizer.zero_grad()
        loss = loss_of(model(x))
        loss.backward()
        return loss

    for _ in range(steps):
        x = batch(width=width).to(dtype)
        optimizer.step(closure)


def filled_with(value, **options):
    model = Stack(1, **options)
    for param in model.parameters():
        nn.init.constant_(param, value)
    return model


def save(path, value, blocking=True):
    future = save_checkpoint(path, fully_shard(filled_with(value)), extra=value, blocking=blocking)
    return future and future.result()


def value_at(path):
    """The one number that the whole checkpoint holds."""
    model = filled_with(-1)
    extra = load_checkpoint(path, model, restore_rng=False).extra
    assert_close(model.state_dict(), filled_with(extra).state_dict())
    return extra


def assert_tidy(path):
    assert os.listdir(path.parent) == [path.name]
    names = [file["name"] for file in manifest.read(path)["files"]]
    assert sorted(os.listdir(path)) == [manifest.NAME, *names]
