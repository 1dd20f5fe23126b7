"""Does my model train the same when sharded?

pytest test_my_model.py
"""

import torch
from torch import nn

from composable_fsdp.testing import assert_trains_the_same


def test_my_model_trains_the_same_when_sharded():
    assert_trains_the_same(
        lambda: nn.Transformer(8, 2, 2, 2, 16, batch_first=True),
        lambda: (torch.randn(3, 5, 8), torch.randn(3, 4, 8)),
        policy="auto",
    )
