"""Tells other tools' checkpoints by the names of their files, and says how to bring each in."""

import re
from collections.abc import Collection

_DEEPSPEED = (
    "DeepSpeed wrote it. Convert it with `python -m deepspeed.checkpoint.ds_to_universal --input_folder "
    "RUN/global_stepN --output_folder RUN/universal`, and read that with "
    "composable_fsdp.integrations.deepspeed.load_universal."
)
_XLA = (
    "torch_xla's FSDP wrote it. Join its weights with `python -m "
    "torch_xla.distributed.fsdp.consolidate_sharded_ckpts --ckpt_prefix PREFIX --ckpt_suffix SUFFIX`, and "
    'give the entry "model" of that file to load_full_state_dict. The converter keeps only the weights, so '
    "the optimizer starts anew."
)
_WAYS_IN = {
    r"(optimizer_\d+|pytorch_model_fsdp_\d+)_rank\d+\.bin|pytorch_model_fsdp_rank\d+\.bin": (
        "FSDP wrote it with one file for each rank, which only that job can read. Save it again from there, "
        "as FULL_STATE_DICT or with torch.distributed.checkpoint."
    ),
    r"pytorch_model_fsdp(_0|\.bin)": (
        "transformers' Trainer or accelerate wrote it with FSDP. ShardedTrainer resumes a Trainer's. For "
        "your own loop, read its files with torch.distributed.checkpoint or load_pretrained."
    ),
    r"\.metadata": (
        "torch.distributed.checkpoint wrote it: load it with that, into sharded_state_dict(model), or with "
        "the optimizer into torch's get_state_dict(model, optimizer)."
    ),
    r"zero": (
        "It is a universal checkpoint of DeepSpeed. Read it with "
        "composable_fsdp.integrations.deepspeed.load_universal."
    ),
    r"zero_to_fp32\.py|global_step\d+|.*mp_rank_\d+_(model|optim)_states\.pt": _DEEPSPEED,
    r".*rank-?\d+-of-\d+.*\.pth?": _XLA,
}
"""By a pattern for the name of a file or a folder in it. The first that matches counts."""


def way_in(names: Collection[str]) -> str | None:
    """Advice for a folder with these entries, if another tool wrote it."""
    for pattern, advice in _WAYS_IN.items():
        if any(re.fullmatch(pattern, name) for name in names):
            return advice
    return None
