"""The round trip from a GPU to the CPU experts and back, for each signalling, at DeepSeek-V3's sizes.

No expert is chosen, so what is timed is posting the inputs, both signals, and a kernel that reads the result. Blocking
cannot be captured, so its figure includes Python, and has no target.
"""

from functools import partial

from benchmarks.gpu import targets
from benchmarks.gpu.context import Cases, Context
from benchmarks.gpu.events import Figures
from ktransformers.kernels.cpu import select_cpu
from ktransformers.kernels.gpu.handoff import SIGNALLINGS, Signalling, time_signallings


def cases(context: Context) -> Cases:
    return {signalling: partial(round_trip, context, signalling) for signalling in SIGNALLINGS}


def round_trip(context: Context, signalling: Signalling) -> Figures:
    def seconds() -> float:
        return time_signallings(context.gpu, select_cpu(), [signalling], *context.size((7168, 58), (64, 1)))[signalling]

    name = "microseconds a layer" if signalling == "blocking" else targets.HANDOFF.name
    return {name: context.median(seconds) * 1e6}
