"""Records what a model's runtime sends."""

import contextlib
from dataclasses import dataclass, field

from composable_fsdp._runtime.state import units_in


def runtime_of(model):
    return next(units_in(model)).runtime


@dataclass
class Sent:
    messages: list = field(default_factory=list)
    """A kind and the names of the units in it, for each message."""
    checks: int = 0
    """Messages on the side channel."""

    def units(self, kind):
        return [name for found, names in self.messages if found == kind for name in names]

    def count(self, kind):
        return sum(found == kind for found, _ in self.messages)


@contextlib.contextmanager
def spy(model):
    runtime, sent = runtime_of(model), Sent()
    traffic, channel = runtime.traffic, runtime.network.channel
    send, before = traffic.send, channel.messages

    def recording(ops, payloads):
        names = [op[1] if op[0] == "stack" else traffic.routes[op[1]].name for op in ops]
        sent.messages.append((ops[0][0], names))
        return send(ops, payloads)

    traffic.send = recording
    try:
        yield sent
    finally:
        del traffic.send
        sent.checks = channel.messages - before
