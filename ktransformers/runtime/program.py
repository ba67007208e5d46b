"""The steps that a family composes its layers from. The CPU and a GPU each have a program that takes them.

A register holds a row of activations for each token, and a `Slice` is some of a register's columns, perhaps split into
heads. A step that has no `out` works in place. Weights are read where the modules hold them.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import nn

from ktransformers.kernels.cpu import native
from ktransformers.runtime import rope
from ktransformers.runtime.experts.backend import ExpertsBackend, RouterConfig
from ktransformers.runtime.forward_batch import ForwardBatch
from ktransformers.runtime.kv_cache.blocks import BlockPool
from ktransformers.runtime.kv_cache.spec import CacheId, CacheSpec, Group, PagedSpec
from ktransformers.weights.packed import PackedMatrix

Slice = native.Slice
Pairing = native.Pairing  # which of a head's columns RoPE turns together


class Unsupported(Exception):
    """The layer has to run as its modules. `plan` prints the reason, after the name of the module if there is one."""

    def __init__(self, reason: str, module: object = None) -> None:
        super().__init__(reason)
        self.module = module


class Linear(Protocol):
    """A stock linear layer or router, or our operator in its place. It may have a `bias` too."""

    weight: torch.Tensor


class Experts(Protocol):
    backend: ExpertsBackend


class PackedHeads(Protocol):
    """MLA's `kv_b_proj` as a matrix for each head's keys, and one for its values."""

    keys: PackedMatrix
    values: PackedMatrix
    keys_are_transposed: bool


class LatentWeights(Protocol):
    kv_b_proj: Linear
    packed_kv_b: PackedHeads | None  # on the CPU
    absorb_for_prefill: bool
    scaling: float


class Program(Protocol):
    hidden: Slice  # the residual stream, which is the program's input and output

    def add_register(self, width: int, is_exact: bool = False) -> Slice:
        """An exact one is fp32 on any device."""

    def norm(self, source: Slice, weight: torch.Tensor, epsilon: float, offset: float, out: Slice) -> None:
        """RMSNorm of each head, times `weight + offset`."""

    def linears(self, source: Slice, linears: Sequence[tuple[Linear, Slice]]) -> None:
        """Several products of one input, each with its `out`."""

    def clamp(self, values: Slice, limit: float) -> None: ...

    def scale(self, values: Slice, factor: float) -> None: ...

    def rotate(self, values: Slice, pairing: Pairing, layer_type: str | None) -> None:
        """RoPE, by the tables that the model makes for that type of layer."""

    def grouped_attention(
        self, qkv: tuple[Slice, Slice, Slice], cache: CacheId, scale: float, sinks: torch.Tensor | None, out: Slice
    ) -> None:
        """Adds the keys and values to the cache, and attends to it within its window. It may spoil `qkv`."""

    def latent_attention(self, queries: Slice, latents: Slice, cache: CacheId, mla: LatentWeights, out: Slice) -> None:
        """Likewise for MLA. `latents` holds the latent and then the RoPE key."""

    def route(self, logits: Slice, config: RouterConfig, bias: torch.Tensor | None) -> None:
        """Chooses the experts for the next `submit_experts`."""

    def submit_experts(self, source: Slice, experts: Experts) -> None:
        """The steps up to `wait_experts` may overlap with them, and must leave `source` alone."""

    def wait_experts(self, out: Slice) -> None: ...

    def fused_mlp(self, source: Slice, gate: Linear, up: Linear, down: Linear, out: Slice) -> bool:
        """down(SiLU(gate(x)) * up(x)) in one step. False if these weights need separate steps."""

    def activate(self, gate: Slice, up: Slice) -> None:
        """gate = SiLU(gate) * up"""

    def gate(self, values: Slice, logits: Slice) -> None:
        """values *= sigmoid(logits), which has as many columns or one."""

    def add(self, values: Slice, factor: float) -> None:
        """hidden += factor * values. It may spoil `values`."""

    def keep_output_rows(self, still_needed: Slice) -> None:
        """Later steps read only this register and `hidden`, and only for the batch's output rows."""


class Executor(Protocol):
    """Runs the program of a span of layers."""

    specs_by_group: Mapping[Group, Mapping[int, PagedSpec]]  # of each layer's keys and values
    gpu_pools: Mapping[Group, BlockPool]
    chunk_tokens: int  # that pass through all the layers at a time

    def turn(self) -> AbstractContextManager[None]:
        """A run, and any use of the pools, happens inside this."""

    def run(
        self, batch: ForwardBatch, hidden: torch.Tensor, tables: rope.Tables, output_rows: list[int] | None
    ) -> torch.Tensor:
        """From [sequences or 1, tokens, hidden size] to the same with only the output rows."""


class LayerComposer(Protocol):
    """What the runtime asks of a family. `families.base.Family` explains each."""

    def compose(self, program: Program, decoder: nn.Module, span: range, with_norm: bool) -> None: ...

    def cache_spec(self, layer: nn.Module) -> CacheSpec: ...

    def fits_fp16(self, layer: nn.Module) -> bool: ...

    def window(self, attention: nn.Module) -> int: ...


def specs_by_group(specs: Mapping[int, CacheSpec]) -> dict[Group, dict[int, PagedSpec]]:
    first = {index: spec.paged[0] for index, spec in specs.items()}
    groups = dict.fromkeys(spec.group for spec in first.values())
    return {group: {index: spec for index, spec in first.items() if spec.group == group} for group in groups}


def rope_columns(columns: dict[str | None, range], layer_type: str | None, values: Slice) -> range:
    """Of a program's RoPE tables, which lie side by side. A layer type gets its own when it first needs them."""
    start = sum(map(len, columns.values()))
    return columns.setdefault(layer_type, range(start, start + values.width // 2))
