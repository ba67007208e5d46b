"""What a benchmark is given: the GPU, the sizes to use, and the clocks."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from benchmarks.gpu.events import Figures

if TYPE_CHECKING:
    import torch

    from ktransformers.kernels.gpu.device import Gpu

Cases = dict[str, Callable[[], Figures | None]]  # by name, the most valuable first
_T = TypeVar("_T")
_REPLAYS = 20  # in a row, so that starting the first and waiting for the last hardly count


class Skip(Exception):
    """A case cannot run on this machine, for this reason."""


@dataclass(frozen=True)
class Context:
    folder: Path  # temporary, and shared by all steps
    is_simulated: bool
    is_warm_up: bool  # it only has to launch each kernel once

    @property
    def gpu(self) -> "Gpu":
        from ktransformers.kernels.devices import all_gpus

        return all_gpus()[0]

    def install_simulation(self) -> None:
        """If it was asked for. Nothing may have imported Triton yet."""
        if self.is_simulated:
            from tests.gpu.support import rig

            rig.install()

    def size(self, real: _T, tiny: _T) -> _T:
        return tiny if self.is_simulated else real

    def repeats(self, count: int) -> int:
        return 1 if self.is_simulated or self.is_warm_up else count

    def random(self, *sizes: int) -> "torch.Tensor":
        import torch

        return torch.randn(sizes, dtype=torch.bfloat16, device=self.gpu.device)

    def median(self, measure: Callable[[], float], rounds: int = 3) -> float:
        """If there are several rounds, one more comes first and does not count."""
        if self.repeats(rounds) > 1:
            measure()
        return statistics.median(measure() for _ in range(self.repeats(rounds)))

    def seconds(self, work: Callable[[], object], rounds: int = 3) -> float:
        def measure() -> float:
            self.gpu.synchronize()
            start = time.perf_counter()
            work()
            self.gpu.synchronize()
            return time.perf_counter() - start

        return self.median(measure, rounds)

    def replay_seconds(self, work: Callable[[], object]) -> float:
        """Of `work` as a CUDA graph, which leaves out Python's time. It must have run before."""
        replay, count = self.gpu.capture(work), self.repeats(_REPLAYS)
        return self.seconds(lambda: [replay() for _ in range(count)]) / count
