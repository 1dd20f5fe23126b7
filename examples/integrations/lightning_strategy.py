"""Train with Lightning, which starts the ranks itself.

python lightning_strategy.py MODEL OUT
"""

import sys

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

from composable_fsdp.integrations.lightning import ShardedStrategy
from composable_fsdp.integrations.transformers import from_pretrained, save_pretrained

source, out = sys.argv[1:]


class Counter(L.LightningModule):
    def configure_model(self):
        if not hasattr(self, "lm"):
            self.lm = from_pretrained(
                AutoModelForCausalLM, source, device_id=self.trainer.strategy.root_device
            )
            self.lm.train()

    def training_step(self, ids):
        return self.lm(ids, labels=ids).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


model, counting = Counter(), torch.arange(3, 19)[:, None] + torch.arange(8)
trainer = L.Trainer(strategy=ShardedStrategy(), devices=2, max_epochs=5, default_root_dir=out, logger=False)
trainer.fit(model, DataLoader(counting, batch_size=2))
save_pretrained(model.lm, out)
