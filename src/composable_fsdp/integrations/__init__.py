"""Support for `transformers`, `peft` and `lightning`, each in the submodule of its name.

None of them is required, and none is imported until its submodule is.
"""
