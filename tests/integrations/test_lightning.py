"""`ShardedStrategy`, held against Lightning's own `DDPStrategy`."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from integrations.architectures import ARCHITECTURES, tokens
from integrations.launch import as_under_torchrun
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from composable_fsdp import CheckpointError, ShardingError, fully_shard, save_checkpoint
from composable_fsdp.integrations.lightning import ShardedStrategy
from composable_fsdp.testing import whole


class LanguageModel(L.LightningModule):
    def __init__(self, rate=0.02):
        super().__init__()
        self.save_hyperparameters({"rate": rate})
        torch.manual_seed(0)
        self.net = ARCHITECTURES["llama"].build()
        self.temperature = nn.Parameter(torch.tensor(1.5))

    def training_step(self, ids):
        logits = self.net(ids[:, :-1]).logits * self.temperature
        return nn.functional.cross_entropy(logits.transpose(1, 2), ids[:, 1:])

    def validation_step(self, ids):
        self.log("loss", self.training_step(ids), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.rate, eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class TwoOptimizers(LanguageModel):
    automatic_optimization = False

    def training_step(self, ids):
        loss = super().training_step(ids)
        if self.trainer.training:
            self.zero_grad()
            self.manual_backward(loss)
            for optimizer in self.optimizers():
                optimizer.step()
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), 0.1, momentum=0.9), torch.optim.Adam([self.temperature])


def loader():
    torch.manual_seed(1)
    data = tokens(8)
    sampler = torch.utils.data.DistributedSampler(data, shuffle=False)
    return DataLoader(data, batch_size=2 // dist.get_world_size(), sampler=sampler)


def make(strategy, folder, *, manual=False, keep=None, **options):
    as_under_torchrun()
    keep = keep or {"save_top_k": -1}
    automatic = {} if manual else {"gradient_clip_val": 0.05, "accumulate_grad_batches": 2}
    return L.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=strategy,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ModelCheckpoint(folder, "{epoch}", **keep, enable_version_counter=False)],
        **{"max_epochs": 2} | automatic | options,
    )


def fit(strategy, folder, resume=None, kind=LanguageModel, **options):
    trainer, model = make(strategy, folder, manual=kind is TwoOptimizers, **options), kind()
    trainer.fit(model, loader(), loader(), ckpt_path=resume)
    weights = {name: whole(param) for name, param in model.named_parameters()}
    return {**weights, "loss": trainer.callback_metrics["loss"]}


def assert_close(got, want, tolerance=1e-4):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance / 10)


def fit_and_resume(folder, kind):
    want = fit("ddp", folder / "ddp", kind=kind)
    assert_close(fit(ShardedStrategy(), folder / "folders", kind=kind), want)
    assert_close(fit(ShardedStrategy(single_file=True), folder / "files", kind=kind), want)
    for source in ("ddp", "folders", "files"):
        start = folder / source / "epoch=0.ckpt"
        assert_close(fit(ShardedStrategy(), folder / f"after-{source}", start, kind), want)
    assert_close(fit("ddp", folder / "ddp-after-files", folder / "files" / "epoch=0.ckpt", kind), want)
    return want


@pytest.mark.transports("collectives")
@pytest.mark.parametrize("kind", [LanguageModel, TwoOptimizers])
def test_fits_saves_and_resumes_as_ddp_does(ranks, tmp_path, kind):
    want = ranks(fit_and_resume, tmp_path, kind)[0]
    assert (tmp_path / "folders" / "epoch=1.ckpt").is_dir()
    loaded = kind.load_from_checkpoint(tmp_path / "files" / "epoch=1.ckpt")
    assert_close({**dict(loaded.named_parameters()), "loss": want["loss"]}, want)


@pytest.mark.soak
def test_resumes_at_another_world_size(wire, tmp_path):
    want = wire(lambda: fit(ShardedStrategy(), tmp_path))[0]
    (got,) = wire(lambda: fit(ShardedStrategy(), tmp_path / "one", tmp_path / "epoch=0.ckpt"), world=1)
    assert_close(got, want)


class WithTeacher(LanguageModel):
    def on_fit_start(self):
        self.teacher = whole(self.temperature).clone()


def resume_from_last(folder):
    first, second, keep = WithTeacher(), WithTeacher(), {"save_top_k": 1, "save_last": True}
    make(ShardedStrategy(), folder, keep=keep, max_epochs=1).fit(first, loader())
    make(ShardedStrategy(), folder, keep=keep).fit(second, loader(), ckpt_path="last")
    assert second.teacher == whole(first.temperature) != first.teacher


def test_a_fit_starts_with_the_last_weights_and_removes_older_folders(wire, tmp_path):
    wire(resume_from_last, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["epoch=1.ckpt", "last.ckpt"]


def validate(folder, single_file):
    want = fit(ShardedStrategy(single_file=single_file), folder)["loss"].item()
    trainer = make(ShardedStrategy(), folder / "unused")
    with trainer.init_module(empty_init=True):
        model = LanguageModel()
    assert model.temperature.is_meta
    model.net.model.rotary_emb = LanguageModel().net.model.rotary_emb
    for path in (folder / "epoch=1.ckpt", None):
        assert trainer.validate(model, loader(), path, verbose=False) == [{"loss": pytest.approx(want)}]
    assert len(fully_shard.state(model)._handles) == 3


@pytest.mark.transports("collectives")
@pytest.mark.parametrize("single_file", [False, True])
def test_validates_a_checkpoint_loaded_from_the_meta_device(ranks, tmp_path, single_file):
    ranks(validate, tmp_path, single_file)


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
def test_follows_the_trainers_precision(wire, tmp_path, precision):
    def compare():
        got, want = (
            fit(s, tmp_path / str(i), precision=precision) for i, s in enumerate([ShardedStrategy(), "ddp"])
        )
        assert_close(got, want, 1e-2 if precision == "bf16-mixed" else 1e-6)

    wire(compare)


def refusals(folder):
    with pytest.raises(ShardingError, match="no keyword 'find_unused_parameters'"):
        ShardedStrategy(find_unused_parameters=True)
    save_checkpoint(folder / "other", LanguageModel())
    with pytest.raises(CheckpointError, match="not saved by Lightning"):
        fit(ShardedStrategy(), folder / "unused", folder / "other")
    early = LanguageModel()
    fully_shard(early.net, process_group=dist.new_subgroups(1)[0])
    with pytest.raises(
        ShardingError, match=r"world size 1, but the trainer's is 2\. Shard in configure_model"
    ):
        make(ShardedStrategy(), folder / "unused").fit(early, loader())


def test_bad_options_foreign_checkpoints_and_other_ranks_are_refused(wire, tmp_path):
    wire(refusals, tmp_path)
