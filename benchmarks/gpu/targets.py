"""What the GPU path is meant to reach. A benchmark reports a figure under a target's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    bound: float
    is_ceiling: bool = False

    def is_met(self, figure: float) -> bool:
        return figure <= self.bound if self.is_ceiling else figure >= self.bound


GEMM = {1: Target("4-bit GEMM over bf16 at batch 1", 3), 16: Target("4-bit GEMM over bf16 at batch 16", 2)}
MLA = Target("MLA decode over FlashInfer", 0.8)
HANDOFF = Target("hand-off, in microseconds a layer", 30, is_ceiling=True)
STREAMING = Target("streamed prefill over the PCIe rate", 0.8)
HYBRID = Target("hybrid decode over the CPU alone", 1.5)
VRAM = Target("peak VRAM over the plan", 1, is_ceiling=True)

TARGETS = [*GEMM.values(), MLA, HANDOFF, STREAMING, HYBRID, VRAM]
