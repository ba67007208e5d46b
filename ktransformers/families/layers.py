"""The parts that families compose their layers from: norms, attention, MLPs and MoE blocks.

The modules are stock ones, or our operators, which pass attributes on to what they replace. While planning they have
no weights yet, so only their shapes and settings may be read here.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import nn

from ktransformers.runtime import rope
from ktransformers.runtime.experts.backend import RouterConfig
from ktransformers.runtime.kv_cache.spec import CacheSpec, PagedSpec
from ktransformers.runtime.program import Experts, LatentWeights, Linear, Pairing, Program, Slice, Unsupported

_LANES = 16  # of the CPU's steps on whole rows


class Norm(Protocol):
    weight: torch.Tensor


class GatedMLP(Protocol):
    gate_proj: Linear
    up_proj: Linear
    down_proj: Linear
    act_fn: nn.Module


class GroupedModule(Protocol):
    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    o_proj: Linear
    head_dim: int
    scaling: float


class LatentModule(LatentWeights, Protocol):
    q_lora_rank: int | None
    q_proj: Linear  # if there is no such rank, and otherwise the next three
    q_a_proj: Linear
    q_a_layernorm: Norm
    q_b_proj: Linear
    kv_a_proj_with_mqa: Linear
    kv_a_layernorm: Norm
    o_proj: Linear
    num_heads: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int


@dataclass(frozen=True)
class GroupedAttention:
    """Grouped-query attention, with the options in the order in which they apply."""

    module: GroupedModule
    has_output_gate: bool = False  # each head's query is followed by a gate for its result
    q_norm: Norm | None = None  # of each head or of all together, as its size tells
    k_norm: Norm | None = None
    clip_qkv: float | None = None
    value_scale: float = 1.0
    layer_type: str | None = None  # if the model has RoPE tables for each
    window: int = 0
    sinks: torch.Tensor | None = None

    def cache_spec(self) -> CacheSpec:
        kv_heads = _out_width(self.module.k_proj) // self.module.head_dim
        value_width = _out_width(self.module.v_proj) // kv_heads
        return CacheSpec((PagedSpec(kv_heads, self.module.head_dim, value_width, self.window),))


@dataclass(frozen=True)
class LatentAttention:
    """DeepSeek's multi-head latent attention (MLA)."""

    module: LatentModule
    pairing: Pairing

    def cache_spec(self) -> CacheSpec:
        return CacheSpec((PagedSpec(1, self.module.kv_lora_rank, self.module.qk_rope_head_dim, is_latent=True),))


Attention = GroupedAttention | LatentAttention


@dataclass(frozen=True)
class Moe:
    experts: Experts
    router: Linear
    config: RouterConfig
    bias: torch.Tensor | None = None  # for the choice of experts, and not for their weights
    shared_expert: GatedMLP | None = None
    shared_gate: Linear | None = None


class LayerBuilder:
    """Adds the parts' steps to a program. Each returns a register that all layers share, so use it before the next."""

    def __init__(self, program: Program, rotary: nn.Module, norm_offset: float, last_layer: int) -> None:
        if program.hidden.width % _LANES:
            raise Unsupported(f"the hidden size is no multiple of {_LANES}")
        self.program, self._rotary, self._norm_offset, self._last_layer = program, rotary, norm_offset, last_layer
        self.layer = 0  # the index of the one that is being composed
        self._registers: dict[tuple[str, int], Slice] = {}

    def norm(self, norm: Norm, source: Slice | None = None, out: Slice | None = None) -> Slice:
        """By default from the hidden states, and into a register of its own."""
        source = source or self.program.hidden
        out = out or self.register("normed", source.width)
        epsilon = vars(norm)["variance_epsilon" if "variance_epsilon" in vars(norm) else "eps"]
        self.program.norm(source, norm.weight, epsilon, self._norm_offset, out)
        return out

    def add(self, *updates: Slice, factor: float = 1.0) -> None:
        """To the hidden states."""
        for update in updates:
            self.program.add(update, factor)

    def attention(self, attention: Attention, x: Slice) -> Slice:
        attended = self.register("attended", attention.module.o_proj.weight.shape[1])
        if isinstance(attention, LatentAttention):
            self._latent(attention, x, attended)
        else:
            self._grouped(attention, x, attended)
        if self.layer == self._last_layer:  # the cache has all that it needs
            self.program.keep_output_rows(attended)
        return self.linears(attended, update=attention.module.o_proj)[0]

    def mlp(self, mlp: GatedMLP, x: Slice, name: str = "update") -> Slice:
        if not type(mlp.act_fn).__name__.startswith("SiLU"):
            raise Unsupported("has another activation than SiLU", mlp)
        if _out_width(mlp.up_proj) % _LANES:
            raise Unsupported(f"is no multiple of {_LANES} wide", mlp)
        out = self.register(name, x.width)
        if not self.program.fused_mlp(x, mlp.gate_proj, mlp.up_proj, mlp.down_proj, out):
            gate, up = self.linears(x, gate=mlp.gate_proj, up=mlp.up_proj)
            self.program.activate(gate, up)
            self.program.linears(gate, [(mlp.down_proj, out)])
        return out

    def moe(self, moe: Moe, x: Slice) -> list[Slice]:
        """The routed experts' result, and then the shared one's."""
        program, updates = self.program, [self.register("update", x.width)]
        program.route(self.linears(x, logits=moe.router)[0], moe.config, moe.bias)
        program.submit_experts(x, moe.experts)
        if moe.shared_expert is not None:  # a GPU computes this meanwhile
            updates.append(self.mlp(moe.shared_expert, x, "shared"))
            if moe.shared_gate is not None:
                program.gate(updates[-1], *self.linears(x, shared_gate=moe.shared_gate))
        program.wait_experts(updates[0])
        return updates

    def linears(self, x: Slice, **linears: Linear) -> list[Slice]:
        """Each one's result, in a register of that name."""
        results = [self.register(name, _out_width(linear)) for name, linear in linears.items()]
        self.program.linears(x, list(zip(linears.values(), results, strict=True)))
        return results

    def register(self, name: str, width: int) -> Slice:
        if (name, width) not in self._registers:
            self._registers[name, width] = self.program.add_register(width, is_exact=name == "logits")
        return self._registers[name, width]

    def _grouped(self, attention: GroupedAttention, x: Slice, attended: Slice) -> None:
        program, module, width = self.program, attention.module, attention.module.head_dim
        projected = self.linears(x, queries=module.q_proj, keys=module.k_proj, values=module.v_proj)
        with_gates = projected[0].heads(2 * width if attention.has_output_gate else width)
        queries, keys = with_gates.columns(0, width), projected[1].heads(width)
        values = projected[2].heads(projected[2].width // keys.count)

        for norm, whole, heads in ((attention.q_norm, projected[0], queries), (attention.k_norm, projected[1], keys)):
            if norm is not None:
                part = heads if len(norm.weight) == width else whole
                self.norm(norm, part, part)
        if attention.clip_qkv is not None:
            for whole in projected:
                program.clamp(whole, attention.clip_qkv)
        if attention.value_scale != 1:
            program.scale(values, attention.value_scale)
        rotated = 2 * len(rope.inverse_frequencies(self._rotary, attention.layer_type))
        for heads in (queries, keys):
            program.rotate(heads.columns(0, rotated), Pairing.HALVES, attention.layer_type)

        results = attended.heads(values.width)
        program.grouped_attention((queries, keys, values), (self.layer, 0), module.scaling, attention.sinks, results)
        if attention.has_output_gate:
            program.gate(results, with_gates.columns(width, width))

    def _latent(self, attention: LatentAttention, x: Slice, attended: Slice) -> None:
        module = attention.module
        rank, nope, rotated = module.kv_lora_rank, module.qk_nope_head_dim, module.qk_rope_head_dim
        if module.q_lora_rank is None:
            queries, latents = self.linears(x, queries=module.q_proj, latents=module.kv_a_proj_with_mqa)
        else:
            narrow, latents = self.linears(x, narrow=module.q_a_proj, latents=module.kv_a_proj_with_mqa)
            [queries] = self.linears(self.norm(module.q_a_layernorm, narrow, narrow), queries=module.q_b_proj)
        queries = queries.heads(nope + rotated)
        self.norm(module.kv_a_layernorm, latents.columns(0, rank), latents.columns(0, rank))
        for part in (queries.columns(nope, rotated), latents.columns(rank, rotated)):
            self.program.rotate(part, attention.pairing, None)
        self.program.latent_attention(queries, latents, (self.layer, 0), module, attended.heads(module.v_head_dim))


def _out_width(linear: Linear) -> int:
    return linear.weight.shape[0]
