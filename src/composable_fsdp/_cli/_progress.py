"""A progress bar in bytes, and sizes as people read them."""

import sys
import time
from collections.abc import Iterable, Iterator

_WIDTH = 30


def human_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if round(count, 1) < 1000:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def printable(text: str) -> str:
    """Names come from the file, and must not be able to steer the terminal."""
    return text if text.isprintable() else ascii(text)


class Progress:
    """Draws on a terminal. A log gets a line now and then, and a short job none."""

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0
        self._terminal = sys.stderr.isatty()
        self._drawn = 0.0 if self._terminal else time.monotonic()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *error: object) -> None:
        if self._terminal:
            self._draw()
            print(file=sys.stderr)

    def advance(self, count: int) -> None:
        self._done += count
        if time.monotonic() - self._drawn > (0.1 if self._terminal else 10):
            self._draw()

    def counting(self, chunks: Iterable[memoryview]) -> Iterator[memoryview]:
        for chunk in chunks:
            yield chunk
            self.advance(len(chunk))

    def _draw(self) -> None:
        self._drawn, share = time.monotonic(), self._done / self._total if self._total else 1.0
        bar = ("#" * int(share * _WIDTH)).ljust(_WIDTH)
        line = f"{self._label} [{bar}] {share:4.0%} of {human_bytes(self._total)}"
        print(f"\r{line}" if self._terminal else line, end="" if self._terminal else "\n", file=sys.stderr)
        sys.stderr.flush()
