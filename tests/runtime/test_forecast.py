from hypothesis import given, settings
from hypothesis import strategies as st

from composable_fsdp._runtime.schedule.plan import Forecast, merge

TRAIN, EVALUATE = (("gather", 1), ("reduce", 1)), (("gather", 2),)


@settings(max_examples=100)
@given(st.lists(st.lists(st.tuples(st.integers(0, 5))).map(tuple), max_size=4))
def test_a_merged_trace_holds_each_in_order(traces):
    merged = merge(traces)
    for trace in traces:
        rest = iter(merged)
        assert all(op in rest for op in trace)


def steps_until_certain(forecast):
    steps = 0
    while forecast.certain() != TRAIN:
        forecast.record(TRAIN, None)
        steps += 1
    return steps


def test_each_surprise_makes_the_forecast_shyer_up_to_a_limit():
    forecast, waits = Forecast(), []
    for _ in range(5):
        waits.append(steps_until_certain(forecast))
        forecast.record(EVALUATE, None)
        forecast.record(TRAIN, None)
    assert waits == [3, 8, 32, 64, 64]


def test_steps_that_alternate_are_foreseen():
    forecast = Forecast()
    for trace in (TRAIN, (), EVALUATE) * 3:
        forecast.record(trace, None)
    for trace in (TRAIN, (), EVALUATE):
        assert forecast.certain() == (trace or None)
        forecast.record(trace, None)
