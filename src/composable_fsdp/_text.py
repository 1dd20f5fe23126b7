"""Sizes as people type and read them."""

import math
import re

from ._errors import ShardingError

_PREFIXES = "kmgtp"
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)(e\+?\d{1,2})?\s*(?:([kmgtp])(i?)(?:b|bytes?)?|b|bytes?)")
_GROUPED = re.compile(r"\d{1,3}(?:(?:,\d{3}){2,}|(?: \d{3})+)(?!\d)|\d+(?:_\d+)+")
_WORDS = re.compile(r"(kilo|mega|giga|tera|peta|gig(?=s?$))s?|(ki|me|gi|te|pe)bi")


def parse_size(size: object) -> int:
    """Bytes. `80GB` and `80g` are powers of 1000, and `80GiB` and `80Gi` are powers of 1024."""
    if isinstance(size, int | float) and not isinstance(size, bool):
        number = float(size)
    else:
        text = " ".join(str(size).lower().split())
        text = _WORDS.sub(lambda word: word[0][0] + ("i" if word[2] else ""), text)
        text = _GROUPED.sub(lambda digits: re.sub(r"\D", "", digits[0]), text)
        # A comma before one or two digits is a decimal comma. Before three it could be either kind.
        match = _SIZE.fullmatch(re.sub(r"^(\d+),(\d{1,2})(?!\d)", r"\1.\2", text))
        if not match:
            raise ShardingError(
                f"{size!r} is not a size. Write a number and a unit, as in 80GB, 79.5 GiB or 81920MiB."
            )
        power = _PREFIXES.index(match[3]) + 1 if match[3] else 0
        number = float(match[1] + (match[2] or "")) * (1024 if match[4] else 1000) ** power
    if not (math.isfinite(number) and number >= 1):
        raise ShardingError(f"A size must be at least one byte, not {size!r}.")
    return round(number)


def format_size(size: int) -> str:
    number, unit = float(size), "B"
    for prefix in "kMGTP":
        if number >= 999.5:
            number, unit = number / 1000, f"{prefix}B"
    digits = 0 if unit == "B" or number >= 99.95 else 1 if number >= 9.995 else 2
    return f"{number:.{digits}f} {unit}"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
