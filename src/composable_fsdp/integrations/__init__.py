"""Support for other libraries, each in the submodule of its name.

They are `transformers`, `peft`, `accelerate`, `lightning` and torch's `pipelining`. None of the first four is
required, and none of those is imported until a submodule needs it.
"""
