"""Load, train and save Hugging Face models without any rank holding the whole of one."""

from .._support import require

require("transformers")

from ._loading import from_config, from_pretrained  # noqa: E402
from ._saving import save_pretrained  # noqa: E402
from ._trainer import ShardedSeq2SeqTrainer, ShardedTrainer  # noqa: E402

__all__ = ["ShardedSeq2SeqTrainer", "ShardedTrainer", "from_config", "from_pretrained", "save_pretrained"]
