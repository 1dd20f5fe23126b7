"""Adds up a step's memory by kind, and remembers its peak."""

from collections import Counter

from .meter import Meter


class Ledger(Meter):
    """It counts what the runtime allocates, and is told how large the activations are."""

    sees_library = True

    def __init__(self) -> None:
        super().__init__()
        self.label, self.phase = "in_flight", "forward"
        self.restart()

    def restart(self) -> None:
        self.peak, self.peak_phase, self._beside = -1, self.phase, dict[str, int]()
        self.at_peak, self.most = dict[str, int](), Counter[str]()

    def beside(self, **sizes: int) -> None:
        if sizes != self._beside:
            self._beside = sizes
            self.grew()

    def grew(self) -> None:
        for label, size in (*self.by_label.items(), *self._beside.items()):
            self.most[label] = max(self.most[label], size)
        total = self.live + sum(self._beside.values())
        if total > self.peak:
            self.peak, self.peak_phase, self.at_peak = total, self.phase, {**self.by_label, **self._beside}
