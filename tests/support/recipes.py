"""Runs the recipes of docs/moving.md as they are printed."""

import contextlib
import os
import re

from support.docs import ROOT


@contextlib.contextmanager
def inside(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def follow(title, folder=".", **names):
    """Returns the recipe's variables. It starts with `names`."""
    page = (ROOT / "docs" / "moving.md").read_text()
    (code,) = re.findall(rf'^```python title="{title}"\n(.*?)^```$', page, re.MULTILINE | re.DOTALL)
    with inside(folder):
        exec(compile(code, f"moving.md: {title}", "exec"), names)
    return names
