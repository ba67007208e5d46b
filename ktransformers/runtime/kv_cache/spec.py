"""What a layer keeps of a sequence, and how much memory that takes. Families declare it, and all else reads it."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from transformers import PreTrainedConfig

from ktransformers.kernels.devices import CPU, compute_dtype
from ktransformers.kernels.gpu.attention import BLOCK_SIZE

CacheId = tuple[int, int]  # a layer's index, and the number of a cache or a state in its spec
Group = tuple[torch.device, int]  # a device and a window. The caches of one group share their block tables.

MAX_RUNNING = 16  # the engine's defaults, for which a GPU's cache is planned
GPU_STEP_TOKENS = 8192
MAX_DECODE_TOKENS = 64  # of all sequences and their drafts in a step. On a CPU, more would gain little.
SPARE_SLOTS = 2  # of states, beyond the running sequences' own, for drafts and the snapshots within a step
_CPU_ROW_ALIGNMENT = 16  # values, as csrc/stack/attention.h has it
_CHECKPOINT_SHARE = 16  # a sliding group has this fraction of the tokens to spare, for prefix reuse
_SPARE_WINDOWS = 32  # or so many windows, since each cached chat needs one however short it is


@dataclass(frozen=True)
class PagedSpec:
    """A row for each token and KV head, which holds a key and then a value. MLA has a latent and a RoPE key instead."""

    kv_heads: int
    key_width: int
    value_width: int
    window: int = 0  # a query sees this many keys, its own included; 0 for all
    is_latent: bool = False
    dtype: torch.dtype = torch.float32
    device: torch.device = CPU
    # With more, a row is an entry (see runtime/program.py). It lies in the block of its last token, and its place there
    # is that token's, divided by this.
    tokens_per_row: int = 1
    name: str | None = None  # of a cache beside the layer's keys and values, as the stock cache has it: "indexer"
    values_are_keys: bool = False  # as in DeepSeek-V4. Like any cache without values, it has a `value_width` of 0.
    keeps_padding: bool = False  # whether the stock cache has rows of this name for padding too, as MiniMax-M3's has

    def rows_per_block(self, block_size: int) -> int:
        return -(-block_size // self.tokens_per_row)

    @property
    def group(self) -> Group:
        return self.device, self.window

    @property
    def value_start(self) -> int:
        return self.key_width if self.is_latent else self._aligned(self.key_width)

    @property
    def row_width(self) -> int:
        return self._aligned(self.value_start + self.value_width)

    @property
    def block_bytes(self) -> int:
        return self.rows_per_block(BLOCK_SIZE) * self.kv_heads * self.row_width * self.dtype.itemsize

    @property
    def token_bytes(self) -> int:
        """On average, where a row covers several."""
        return -(-self.block_bytes // BLOCK_SIZE)

    def split(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of the keys and of the values."""
        keys = rows.narrow(-1, 0, self.key_width)
        return keys, keys if self.values_are_keys else rows.narrow(-1, self.value_start, self.value_width)

    def _aligned(self, width: int) -> int:
        return -(-width // _CPU_ROW_ALIGNMENT) * _CPU_ROW_ALIGNMENT if self.device == CPU else width


@dataclass(frozen=True)
class StateSpec:
    """A tensor of fixed size for each sequence, such as a recurrent state or the tail of a convolution."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    device: torch.device = CPU
    # "tail" is a compressor's unfinished entry, and "ids" the last token ids, which the stock cache takes for a "conv".
    kind: Literal["conv", "recurrent", "tail", "ids"] = "conv"
    key: int | str = 0  # among those of its kind in the stock cache's layer: a `state_idx`, or a tail's name

    @property
    def slot_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def to(self, device: torch.device) -> "StateSpec":
        dtype = compute_dtype(device) if self.kind == "conv" else torch.float32  # others would pile up their rounding
        return replace(self, dtype=dtype, device=CPU if self.kind == "ids" else device)


@dataclass(frozen=True)
class CacheSpec:
    """Of one layer, which may keep nothing. If it has keys and values, they are its first paged cache."""

    paged: tuple[PagedSpec, ...] = ()
    states: tuple[StateSpec, ...] = ()
    device: torch.device = CPU  # where the layer runs

    def to(self, device: torch.device, kv_dtype: torch.dtype) -> "CacheSpec":
        """A family declares the shapes. The plan decides where they lie, and how precise the keys and values are."""
        return CacheSpec(
            tuple(replace(each, device=device, dtype=kv_dtype) for each in self.paged),
            tuple(each.to(device) for each in self.states),
            device,
        )


@dataclass(frozen=True)
class Capacity:
    """What a KV cache has room for."""

    tokens: int  # of all sequences together
    sequences: int = MAX_RUNNING  # that run at once
    step_tokens: int = GPU_STEP_TOKENS  # that one step may prefill
    spare_slots: int = SPARE_SLOTS

    def num_blocks(self, window: int) -> int:
        """A sliding group needs each running sequence's window, the tokens of one step, and some checkpoints."""
        total = blocks_for(self.tokens)
        in_use = self.sequences * (blocks_for(window) + 2) + blocks_for(self.step_tokens) + 1
        spare = max(total // _CHECKPOINT_SHARE, min(_SPARE_WINDOWS * (blocks_for(window) + 1), total // 4))
        return min(total, in_use + spare) if window else total

    def bytes_by_device(self, specs: Iterable[PagedSpec]) -> Counter[torch.device]:
        sizes: Counter[torch.device] = Counter()
        for spec in specs:
            sizes[spec.device] += self.num_blocks(spec.window) * spec.block_bytes
        return sizes


def has_keys(config: PreTrainedConfig, layer: int) -> bool:
    """Whether the layer has attention with keys and values, whoever's module runs it."""
    kinds = getattr(config, "layer_types", None)
    return not kinds or kinds[layer] not in ("linear_attention", "conv", "moe", "mlp")


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
