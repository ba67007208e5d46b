"""Fixed figures in place of the timings that a load takes, since real time says nothing about a simulated GPU.

Copies need none, as the simulation has a clock for them.
"""

from ktransformers.kernels.gpu import break_even, handoff
from tests.gpu.support import rig

HANDOFF_SECONDS = {"callbacks": 60e-6, "flags": 10e-6, "blocking": 200e-6}

time_signallings, least_seconds = handoff.time_signallings, break_even.least_seconds  # the product's own


def install():
    """The CPU then takes no time, so a tiny model is streamed only for hundreds of tokens."""
    if rig.IS_SIMULATED:
        handoff.time_signallings = lambda gpu, cpu, ways, **sizes: {way: HANDOFF_SECONDS[way] for way in ways}
        break_even.least_seconds = lambda work: 0.0
