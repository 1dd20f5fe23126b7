"""A state machine draws whole programs, with late ranks, and holds each against one plain process."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from support import program

from composable_fsdp.testing.strategies import sharding_options

routes = st.lists(st.integers(0, program.BLOCKS - 1), max_size=5)
per_rank = st.one_of(routes.map(lambda route: [route] * 4), st.lists(routes, min_size=4, max_size=4))
delays = st.lists(st.sampled_from([0, 0, 0.002, 0.01]), min_size=4, max_size=4)
repeats = st.sampled_from([1, 1, 5])
"""Five like steps make the ranks follow a plan without asking, so that the next move surprises them."""


def machine_on(ranks):
    class Program(RuleBasedStateMachine):
        def send(self, *args):
            ranks(*args, world=self.world, timeout=60)

        @initialize(
            world=st.integers(2, 4),
            owners=st.lists(
                st.one_of(st.sampled_from(["parent", "replicate"]), sharding_options()),
                min_size=4,
                max_size=4,
            ),
            root=st.one_of(st.just("replicate"), sharding_options()),
            tied=st.booleans(),
            optimizer=st.sampled_from(list(program.OPTIMIZERS)),
        )
        def start(self, world, owners, root, tied, optimizer):
            self.world = world
            self.send(program.start, owners, root, tied, optimizer)

        @rule(
            work=st.sampled_from(list(program.WORK)),
            routes=per_rank,
            delays=delays,
            clip=st.booleans(),
            times=repeats,
        )
        def train(self, work, routes, delays, clip, times):
            self.send(program.train, work, routes, delays, clip, times)

        @rule(work=st.sampled_from(list(program.WORK)), routes=per_rank, delays=delays)
        def accumulate(self, work, routes, delays):
            self.send(program.accumulate, work, routes, delays)

        @rule(
            mode=st.sampled_from(list(program.MODES)),
            counts=st.lists(st.integers(0, 4), min_size=4, max_size=4),
            routes=per_rank,
            delays=delays,
        )
        def evaluate(self, mode, counts, routes, delays):
            self.send(program.evaluate, mode, counts, routes, delays)

        @rule(
            change=st.sampled_from(list(program.CHANGES)),
            block=st.integers(0, program.BLOCKS - 1),
            delays=delays,
        )
        def change(self, change, block, delays):
            self.send(program.change, change, block, delays)

        @rule(in_backward=st.booleans(), route=routes)
        def fail(self, in_backward, route):
            self.send(program.fail, in_backward, route)

        @rule()
        def compare(self):
            self.send(program.compare)

        def teardown(self):
            if hasattr(self, "world"):
                self.send(program.finish)

    return Program


def machine_with_budget_on(ranks):
    class Program(machine_on(ranks)):
        @initialize(
            memory=st.sampled_from([1500, 4000, 9000, "1MiB"]),
            layout=st.sampled_from([(4, 2), (4, 2), (2, 2), (3, 3)]),
            owners=st.lists(st.one_of(st.just("parent"), sharding_options()), min_size=4, max_size=4),
            root=sharding_options(),
            tied=st.booleans(),
            optimizer=st.sampled_from(list(program.OPTIMIZERS)),
        )
        def start(self, memory, layout, owners, root, tied, optimizer):
            self.world, ranks_per_host = layout
            self.send(program.start_with_budget, memory, ranks_per_host, owners, root, tied, optimizer)

        @rule(routes=per_rank, delays=delays, clip=st.booleans(), times=repeats)
        def train_on_micro_batches(self, routes, delays, clip, times):
            self.send(program.train, "accumulated", routes, delays, clip, times)

    return Program


@pytest.mark.slow
@pytest.mark.hypothesis
def test_any_program_trains_as_in_one_process(ranks):
    run_state_machine_as_test(
        machine_on(ranks),
        settings=settings(stateful_step_count=10, max_examples=settings().max_examples * 2 // 3),
    )


@pytest.mark.slow
@pytest.mark.hypothesis
@pytest.mark.transports("collectives")
def test_any_program_with_a_budget_on_any_hosts_trains_as_in_one_process(ranks):
    run_state_machine_as_test(
        machine_with_budget_on(ranks),
        settings=settings(stateful_step_count=8, max_examples=settings().max_examples * 2 // 3),
    )
