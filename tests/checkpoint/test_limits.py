"""Whatever can be saved can be loaded, and half a step is never saved."""

import errno
import json
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.device import on_current_device
from support.models import Stack, backward, by_block
from torch import nn

from composable_fsdp import CheckpointError, load_checkpoint, save_checkpoint
from composable_fsdp._checkpoint import manifest, values
from composable_fsdp.testing import whole


def nested(levels, wrap):
    value = 1
    for _ in range(levels):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    "wrap", [lambda v: {"inner": v}, lambda v: [v], lambda v: (v,)], ids=["dict", "list", "tuple"]
)
@pytest.mark.parametrize("keyword", ["extra", "rank_extra"])
def test_nesting_loads_up_to_the_limit_and_is_refused_past_it(tmp_path, keyword, wrap):
    model, value = nn.Linear(1, 1), nested(values.MOST_LEVELS, wrap)
    save_checkpoint(tmp_path, model, **{keyword: value})
    with pytest.raises(CheckpointError, match="nested more than 250 levels"):
        save_checkpoint(tmp_path, model, **{keyword: wrap(value)})
    assert getattr(load_checkpoint(tmp_path, model), keyword) == value


@pytest.mark.parametrize("keyword", ["extra", "rank_extra"])
def test_values_past_the_limit_in_size_are_neither_saved_nor_read(tmp_path, monkeypatch, keyword):
    model = nn.Linear(1, 1)
    save_checkpoint(tmp_path, model, **{keyword: "a" * 5000})
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "MOST_BYTES", 4000)
        with pytest.raises(CheckpointError, match="the limit is 4,000"):
            save_checkpoint(tmp_path, model, **{keyword: "b" * 5000})
        with pytest.raises(CheckpointError, match="the limit is 4,000"):
            load_checkpoint(tmp_path, model)
    assert getattr(load_checkpoint(tmp_path, model), keyword) == "a" * 5000


@pytest.mark.parametrize(
    "make",
    [
        lambda: nested(40, lambda inner: [inner, inner]),
        lambda: nested(40, lambda inner: {"a": inner, "b": (inner,)}),
        lambda: ["a" * 2**20] * 2**20,
        lambda: [bytes(2**20)] * 2**20,
    ],
    ids=["lists", "dicts", "strings", "bytes"],
)
@pytest.mark.parametrize("keyword", ["extra", "rank_extra"])
def test_terabytes_of_values_are_refused_before_they_are_encoded(tmp_path, monkeypatch, keyword, make):
    def encode(value, where, *rest, encode=values.encode):
        assert where != keyword
        return encode(value, where, *rest)

    monkeypatch.setattr(values, "encode", encode)
    with pytest.raises(CheckpointError, match=f": {keyword} is too large"):
        save_checkpoint(tmp_path, nn.Linear(1, 1), **{keyword: make()})


def test_what_is_just_within_the_limit_is_not_taken_for_larger():
    value = [None, True, -7, 10**30, 0.1, float("nan"), "é\n", b"abcd", (), {1: {2}}, Path(), 1j, torch.int8]
    for each in (value, *value):
        text = json.dumps(values.encode(each, "extra", None), separators=(",", ":"))
        assert not values.is_larger(each, "extra", len(text))


def test_an_io_error_is_not_taken_for_a_missing_file(tmp_path, monkeypatch):
    def stat(path, stat=os.stat, **options):
        if str(path).endswith(".safetensors"):
            raise OSError(errno.EIO, "Input/output error")
        return stat(path, **options)

    save_checkpoint(tmp_path, model := nn.Linear(1, 1))
    monkeypatch.setattr(Path, "is_file", lambda path: os.path.isfile(path))  # as from Python 3.14 on
    monkeypatch.setattr(os, "stat", stat)
    with pytest.raises(CheckpointError, match="Input/output error") as caught:
        load_checkpoint(tmp_path, model)
    assert type(caught.value) is CheckpointError


def test_a_shape_that_the_files_do_not_hold_is_refused_before_it_is_allocated(tmp_path):
    save_checkpoint(tmp_path, model := nn.Linear(1, 1), extra=torch.ones(2))
    fields = json.loads((tmp_path / manifest.NAME).read_text())
    fields["tensors"]["extra"].update(shape=[2**50], step=2**50)
    del fields["checksum"]
    (tmp_path / manifest.NAME).write_text(manifest.to_text(fields))
    with pytest.raises(CheckpointError, match="lacks its piece of extra"):
        load_checkpoint(tmp_path, model)


class Interrupted(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        for index, param in enumerate(self.param_groups[0]["params"]):
            if index == 2:
                signal.raise_signal(signal.SIGUSR1)
            param.add_(1)


def save_in_mid_step(path, raises):
    def stop(*_):
        raise KeyboardInterrupt

    model = by_block()(Stack(1))
    before, optimizer = whole(model.stem.weight), Interrupted(model.parameters())
    save_checkpoint(path, model)
    previous = signal.signal(signal.SIGUSR1, stop if raises else lambda *_: save_checkpoint(path, model))
    try:
        with pytest.raises(CheckpointError, match="raised halfway" if raises else "middle of its step"):
            try:
                optimizer.step()
            except KeyboardInterrupt:
                save_checkpoint(path, model)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    load_checkpoint(path, model)
    assert torch.equal(whole(model.stem.weight), before)
    save_checkpoint(path, model)


@pytest.mark.parametrize("raises", [False, True])
def test_half_a_step_is_never_saved(ranks, tmp_path, raises):
    ranks(save_in_mid_step, tmp_path, raises)


def save_around_a_step(path):
    model = by_block()(Stack(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(lambda *_: save_checkpoint(path / "before", model))
    optimizer.register_step_post_hook(lambda *_: save_checkpoint(path / "after", model))
    optimizer.step(lambda: (backward(model), save_checkpoint(path / "closure", model)))


def test_hooks_and_closures_of_a_step_may_save(ranks, tmp_path):
    ranks(save_around_a_step, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["after", "before", "closure"]


def save_an_average(path, options):
    model = by_block(**options)(Stack(1))
    average = [param.detach().double() * 0.5 for param in model.parameters()]
    save_checkpoint(path, model, extra={"decay": 0.5, "rank": dist.get_rank(), "shadow_params": average})
    with pytest.raises(CheckpointError, match="different state"):
        save_checkpoint(path, model, extra=None if dist.get_rank() else [torch.zeros_like(model.head.bias)])
    return list(map(whole, average))


def load_an_average(path):
    model = by_block()(Stack(1))
    extra = load_checkpoint(path, model, restore_rng=False).extra
    assert extra["rank"] == 0
    for average, param in zip(extra["shadow_params"], model.parameters(), strict=True):
        assert average.to_local().shape == param.to_local().shape
        average.add_(param.detach(), alpha=0)
    return list(map(whole, extra["shadow_params"]))


@pytest.mark.parametrize("options", [{}, {"flatten_parameters": True}], ids=str)
def test_extra_holds_sharded_tensors_which_load_at_any_world_size(ranks, tmp_path, options):
    want = ranks(save_an_average, tmp_path, options)[0]
    torch.testing.assert_close(ranks(load_an_average, tmp_path, world=3)[2], want)
    torch.testing.assert_close(
        load_checkpoint(tmp_path, Stack(1), restore_rng=False).extra["shadow_params"], want
    )


def save_in_the_background_with_torch(path, options):
    model = by_block(**options)(Stack(1))
    optimizer = torch.optim.AdamW(model.parameters())
    backward(model)
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    want = [whole(model.head.weight), whole(average := optimizer.state[model.head.weight]["exp_avg"])]
    saving = on_current_device(lambda: dcp.async_save(state, checkpoint_id=path))
    optimizer.step()
    saving.result()
    on_current_device(lambda: dcp.load(state, checkpoint_id=path))
    torch.testing.assert_close([whole(model.head.weight), whole(average)], want, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"flatten_parameters": True}], ids=str)
def test_torchs_async_save_takes_optimizer_state(ranks, tmp_path, options):
    ranks(save_in_the_background_with_torch, tmp_path, options)
