"""Which torch is installed, for changes of behaviour that no attribute shows."""

import torch


def torch_release() -> tuple[int, int]:
    """A nightly or a vendor's build counts as the release that it leads up to."""
    major, minor = torch.__version__.split(".")[:2]
    return int(major), int(minor)
