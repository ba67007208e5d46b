"""Choosing the number of streams. The only clock here is a made-up one."""

import pytest

from ktransformers.kernels import bandwidth
from ktransformers.kernels.cpu import native
from tests.support import blocks


@pytest.fixture
def tuned(monkeypatch):
    def tune(milliseconds, weight_bytes=1 << 30, delays=()):
        """The times are by the number of streams, which the product itself must have been given."""
        clock, real, delays = [0.0], bandwidth._seconds, iter(delays)

        def timed(cpu, streams, read, *arguments):
            def read_slowly():
                clock.append(clock[-1] + (milliseconds[cpu.streams] + next(delays, 0)) / 1e3)
                read(*arguments)

            return real(cpu, streams, read_slowly)

        monkeypatch.setattr(bandwidth, "_seconds", timed)
        monkeypatch.setattr(bandwidth, "time", type("Time", (), {"perf_counter": lambda: clock[-1]}))
        bandwidth.tune_streams(cpu := native.Cpu(blocks.ISAS[0], 1), weight_bytes)
        return cpu.streams

    monkeypatch.setattr(bandwidth, "_LEAST_TUNED_BYTES", 1 << 20)
    monkeypatch.setattr(bandwidth, "_PROBE_BYTES", 1 << 20)
    return tune


def test_the_fewest_streams_that_are_about_the_fastest_are_taken(tuned):
    assert tuned({1: 1.3, 2: 1.2, 4: 1.1, 8: 1}) == 8
    assert tuned({1: 1.1, 2: 1.01, 4: 1, 8: 1.2}) == 2
    assert tuned({1: 1, 2: 1, 4: 1, 8: 1}) == 1


def test_other_programs_do_not_decide(tuned):
    times = {1: 1.3, 2: 1.2, 4: 1.1, 8: 1}
    assert tuned(times, delays=[delay * (turn > 0) for delay in range(1, 10) for turn in range(4)]) == 8
    assert tuned(times, delays=(delay * (turn > 0) for delay in range(1, 999) for turn in range(4))) == 4  # the default


def test_a_small_model_and_a_lack_of_memory_keep_the_default(tuned, monkeypatch):
    def refuse(*arguments):
        raise MemoryError

    default = native.Cpu(blocks.ISAS[0], 1).streams
    assert tuned({}, weight_bytes=(1 << 20) - 1) == default
    monkeypatch.setattr(bandwidth, "_matrices", refuse)
    assert tuned({}) == default
