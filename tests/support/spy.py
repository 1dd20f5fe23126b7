"""Records what a model's runtime sends."""

import contextlib
from dataclasses import dataclass, field

from composable_fsdp._runtime.schedule.ops import SmallGather
from composable_fsdp._runtime.units.lookup import units_in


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
    executor, channel = runtime.executor, runtime.comm.control
    send, before = executor.send, channel.messages

    def recording(ops, payloads):
        names = [op.doing if isinstance(op, SmallGather) else executor.route_of(op.route).name for op in ops]
        sent.messages.append((ops[0].kind, names))
        return send(ops, payloads)

    executor.send = recording
    try:
        yield sent
    finally:
        del executor.send
        sent.checks = channel.messages - before
