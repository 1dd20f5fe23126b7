"""Guesses the next segment from the earlier ones. All ranks feed it the same, so all guess alike."""

import difflib
import functools
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from .ops import Op, Trace

K = TypeVar("K")
V = TypeVar("V")

_REMEMBERED = 64
_MOST_REPEATS = 64
_RECENT = 8


def merge(traces: Iterable[Trace]) -> Trace:
    """A short trace that holds each of `traces` in order."""
    return functools.reduce(_merge_two, dict.fromkeys(traces), ())


def _merge_two(first: Trace, second: Trace) -> Trace:
    rest = iter(first)
    if all(op in rest for op in second):
        return first
    merged: list[Op] = []
    for tag, a, b, c, d in difflib.SequenceMatcher(None, first, second, autojunk=False).get_opcodes():
        merged += first[a:b] if tag == "equal" else first[a:b] + second[c:d]
    return tuple(merged)


def remember(table: dict[K, V], key: K, value: V) -> V:
    """Store an entry, and forget the one that was stored longest ago if there are too many."""
    table.pop(key, None)
    table[key] = value
    if len(table) > _REMEMBERED:
        del table[next(iter(table))]
    return value


@dataclass
class _Guess:
    trace: Trace
    repeats: int = 0
    required: int = 2


@dataclass
class _Cover:
    """A trace that holds the recent ones with one opening, for steps that vary."""

    trace: Trace = ()
    recent: deque[Trace] = field(default_factory=lambda: deque(maxlen=_RECENT))
    age: int = 0

    def add(self, trace: Trace) -> None:
        self.recent.append(trace)
        self.age += 1
        self.trace = merge(self.recent if self.age % _RECENT == 0 else (self.trace, trace))


class Forecast:
    """Owns the recent traces, and which has followed which.

    A trace that has repeated is certain, and the ranks follow it without asking each other. A wrong forecast
    wastes the messages of one segment, so each one raises the number of repeats that is required.
    """

    def __init__(self) -> None:
        self._situation: tuple[Trace, int] = ((), 0)
        """The last trace that had ops, and how many empty segments have followed it."""
        self._guesses: dict[tuple[Trace, int], _Guess] = {}
        self._covers: dict[Op, _Cover] = {}

    def certain(self) -> Trace | None:
        """The next trace, if it is sure enough to be followed without asking the other ranks."""
        guess = self._guesses.get(self._situation)
        return guess.trace if guess and guess.repeats >= guess.required else None

    def opening_with(self, op: Op) -> Trace | None:
        guess, cover = self._guesses.get(self._situation), self._covers.get(op)
        if guess and guess.repeats >= 2 and guess.trace[:1] == (op,):
            return guess.trace
        return cover.trace if cover else None

    def record(self, trace: Trace, opening: Op | None) -> None:
        guess = self._guesses.get(self._situation)
        if guess and guess.trace != trace:
            if guess.repeats >= guess.required:
                guess.required = min(4 * guess.required, _MOST_REPEATS)
            guess.trace, guess.repeats = trace or guess.trace, 0
        if not trace:
            self._situation = self._situation[0], self._situation[1] + 1
            return
        remember(self._guesses, self._situation, guess or _Guess(trace)).repeats += 1
        opening = opening or trace[0]
        remember(self._covers, opening, self._covers.get(opening) or _Cover()).add(trace)
        self._situation = trace, 0
