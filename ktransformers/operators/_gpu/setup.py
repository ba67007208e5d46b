"""What the plan tells operators about a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass

from ktransformers.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class GpuSetup:
    chunk_tokens: int  # in flight at a time
    cache_tokens: int
    stream_buffer_bytes: int  # of each of the two
    prefill_threshold: int
    refreshes_experts: bool
    deferred_experts: int
    attention_backend: str
    uses_graphs: bool


@dataclass(frozen=True)
class ExpertShare:
    """The GPU's part in one layer's routed experts."""

    residents: Sequence[int] = ()
    is_streamed: bool = False
    source: Checkpoint | None = None  # of the residents, if it is not that of the experts in RAM
