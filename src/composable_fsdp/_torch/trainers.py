"""Notices transformers' own `Trainer` as it wraps a model, since it has no hook for that."""

import sys
import traceback


def trainer_that_wraps() -> str | None:
    """The name of the class whose `train` is on the stack."""
    module = sys.modules.get("transformers.trainer")
    for frame, _ in traceback.walk_stack(None):
        if module and frame.f_globals is vars(module) and frame.f_code.co_name == "train":
            return type(frame.f_locals["self"]).__name__
    return None
