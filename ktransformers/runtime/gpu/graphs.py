"""A decode step as one CUDA graph or, failing that, as graphs with eager steps between them."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

from ktransformers.errors import KTransformersError, first_line, warn
from ktransformers.runtime.gpu.frame import Frame
from ktransformers.runtime.gpu.program import GpuProgram, Step

Replay = Callable[[], None]

_TOLERANCE = 0.01  # a replay runs the same kernels, but cuBLAS may choose others in a graph


def run_steps(steps: Sequence[Step], frame: Frame) -> None:
    for step in steps:
        step.run(frame)


class Recorder:
    """One for each GPU of a model. A way that has failed is not tried again."""

    def __init__(self, is_enabled: bool) -> None:
        self.ways = ["whole", "piecewise"] if is_enabled else []

    def run_and_record(self, program: GpuProgram, frame: Frame) -> Replay:
        """Runs the frame's step, and returns what runs later ones. A step is the same if it is repeated."""
        eager, hidden = partial(run_steps, program.steps, frame), frame.rows(program.hidden)
        inputs = hidden.clone()
        eager()
        if not self.ways or not hidden.isfinite().all():  # which is reported later
            return eager

        expected, replay, problems = hidden.clone(), None, []
        while self.ways and replay is None:
            try:
                candidate = _capture(program, frame, is_whole=self.ways[0] == "whole")
                hidden.copy_(inputs)
                candidate()
                if not (hidden - expected).norm() <= _TOLERANCE * expected.norm():
                    raise KTransformersError("its replay gives another result")
                replay = candidate
            except (RuntimeError, KTransformersError) as error:
                problems.append(f"a {self.ways.pop(0)} CUDA graph cannot be used: {first_line(error)}")
        if problems:
            warn(f"{'; '.join(problems)}. Decoding will be slower.")
        if replay is None:
            hidden.copy_(inputs)
            eager()
        return replay or eager


def _capture(program: GpuProgram, frame: Frame, is_whole: bool) -> Replay:
    handoff = program.handoff if is_whole and program.handoff and program.handoff.is_capturable else None

    def is_eager(step: Step) -> bool:
        if step.attends:
            return not (is_whole and program.backend.is_capturable)
        return step.involves_cpu and handoff is None

    capture = (handoff or frame.pool.gpu).capture
    parts = [(eager, partial(run_steps, list(group), frame)) for eager, group in groupby(program.steps, is_eager)]
    replays = [work if eager else capture(work) for eager, work in parts]

    def replay() -> None:
        for part in replays:
            part()

    return replay
