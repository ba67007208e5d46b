"""Translates decoder layers into a native program that shares their weights."""

from dataclasses import asdict
from typing import Any

import torch
from numpy.typing import NDArray

from ktransformers.families.base import Family
from ktransformers.families.decoder import child
from ktransformers.kernels.cpu import as_array, native
from ktransformers.operators._stack.cache import RowLayout
from ktransformers.operators.attention import KDeepseekV2Attention
from ktransformers.weights.packed import PackedMatrix

Slice = native.Slice


class Composer:
    """Takes modules for which `optimize.tiers` found no obstacle. Operators pass attributes on to what they replace."""

    def __init__(self, family: type[Family], hidden_size: int, rotated_width: int) -> None:
        self.family = family
        self.rotated_width = rotated_width
        self.program = native.Program(hidden_size)
        self.layouts: list[RowLayout] = []  # of each layer's cache
        self._registers: dict[tuple[str, int], Slice] = {}

    def layer(self, layer: Any, is_last: bool) -> None:
        program, hidden = self.program, self.program.hidden
        residual_factor = getattr(layer, "residual_multiplier", 1.0)
        normed = self._register("normed", hidden.width)

        self.norm(layer.input_layernorm, hidden, normed)
        attention = layer.self_attn
        attend = self._latent_attention if isinstance(attention, KDeepseekV2Attention) else self._grouped_attention
        attended = attend(attention, normed)
        if is_last:  # the cache has all that it needs
            program.drop_unwanted(attended)
        [update] = self._linears(attended, update=attention.o_proj)
        program.add(update, residual_factor)

        self.norm(layer.post_attention_layernorm, hidden, normed)
        block = child(layer, "mlp", "block_sparse_moe")
        program.add(
            self._experts(block, normed) if hasattr(block, "experts") else self._mlp(block, normed), residual_factor
        )
        if (shared := child(block, "shared_experts", "shared_expert")) is not None:
            update = self._mlp(shared, normed)
            if hasattr(block, "shared_expert_gate"):
                program.gate(update, *self._linears(normed, shared_gate=block.shared_expert_gate))
            program.add(update, residual_factor)

    def _grouped_attention(self, attention: Any, normed: Slice) -> Slice:
        program, width = self.program, attention.head_dim
        queries, keys, values = self._linears(
            normed, queries=attention.q_proj, keys=attention.k_proj, values=attention.v_proj
        )
        attended = self._register("attended", attention.o_proj.in_features)
        is_gated = queries.width == 2 * attended.width  # each head's query is followed by a gate for its result
        query_heads = queries.heads(2 * width if is_gated else width).columns(0, width)

        for name, whole, heads in (("q_norm", queries, query_heads), ("k_norm", keys, keys.heads(width))):
            if (norm := child(attention, name)) is not None:
                normed_part = heads if len(norm.weight) == width else whole
                self.norm(norm, normed_part, normed_part)
        if (limit := getattr(attention.config, "clip_qkv", None)) is not None:
            for projected in (queries, keys, values):
                program.clamp(projected, limit)
        for heads in (query_heads, keys.heads(width)):
            program.rotate(heads.columns(0, self.rotated_width), self.family.pairing(attention))

        window, sinks = self.family.window(attention), _array(getattr(attention, "sinks", None))
        program.grouped_attention(
            query_heads, keys.heads(width), values.heads(width), attention.scaling, window, sinks, attended.heads(width)
        )
        if is_gated:
            program.gate(attended.heads(width), queries.heads(2 * width).columns(width, width))
        self.layouts.append(RowLayout.of_keys_and_values(keys.width // width, width, window))
        return attended

    def _latent_attention(self, attention: Any, normed: Slice) -> Slice:
        rank, plain, rotated = attention.kv_lora_rank, attention.qk_nope_head_dim, attention.qk_rope_head_dim
        if attention.q_lora_rank is None:
            queries, latents = self._linears(normed, queries=attention.q_proj, latents=attention.kv_a_proj_with_mqa)
        else:
            narrow, latents = self._linears(normed, narrow=attention.q_a_proj, latents=attention.kv_a_proj_with_mqa)
            self.norm(attention.q_a_layernorm, narrow, narrow)
            [queries] = self._linears(narrow, queries=attention.q_b_proj)
        queries = queries.heads(plain + rotated)
        self.norm(attention.kv_a_layernorm, latents.columns(0, rank), latents.columns(0, rank))
        for part in (queries.columns(plain, rotated), latents.columns(rank, rotated)):
            self.program.rotate(part, self.family.pairing(attention))

        attended, up = self._register("attended", attention.o_proj.in_features), attention._packed
        self.program.latent_attention(
            queries,
            latents,
            up.keys.native,
            up.values.native,
            up.keys_are_transposed,
            attention.scaling,
            attention.absorb_for_prefill,
            attended.heads(attention.v_head_dim),
        )
        self.layouts.append(RowLayout.of_latents(rank, rotated))
        return attended

    def _experts(self, block: Any, normed: Slice) -> Slice:
        router = child(block, "gate", "router")
        [logits], update = self._linears(normed, logits=router), self._register("update", normed.width)
        routing = asdict(self.family.routing(router))
        bias = _array(getattr(router, "e_score_correction_bias", getattr(block, "e_score_correction_bias", None)))
        self.program.experts(normed, logits, native.Router(**routing), bias, block.experts._cpu_experts.fused, update)
        return update

    def _mlp(self, mlp: Any, normed: Slice) -> Slice:
        linears = mlp.gate_proj, mlp.up_proj, mlp.down_proj
        gate, up, down = map(_matrix, linears)
        # As one expert, the wide middle is never stored in fp32. But that would copy the biases.
        if gate and up and down and not down.is_reordered and all(linear.bias is None for linear in linears):
            update = self._register("update", normed.width)
            self.program.mlp(normed, native.Experts([(gate.native, up.native, down.native)], native.Gating()), update)
            return update
        gated, factors = self._linears(normed, gated=mlp.gate_proj, factors=mlp.up_proj)
        self.program.activate(gated, factors)
        return self._linears(gated, update=mlp.down_proj)[0]

    def _linears(self, source: Slice, **linears: Any) -> list[Slice]:
        """Each one's result, in a register of that name."""
        results, packed = [], []
        for name, linear in linears.items():
            results.append(out := self._register(name, linear.weight.shape[0]))
            bias = _array(getattr(linear, "bias", None))
            if matrix := _matrix(linear):
                packed.append((matrix.native, bias, out))
            else:
                self.program.dense(source, as_array(linear.weight), bias, out)
        if packed:
            self.program.linear(source, packed)
        return results

    def norm(self, norm: Any, source: Slice, out: Slice) -> None:
        epsilon = norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
        self.program.norm(source, as_array(norm.weight), epsilon, self.family.norm_offset, out)

    def _register(self, name: str, width: int) -> Slice:
        """All layers use the same ones."""
        if (name, width) not in self._registers:
            self._registers[name, width] = self.program.add_register(width)
        return self._registers[name, width]


def _matrix(linear: Any) -> PackedMatrix | None:
    return getattr(linear.weight, "matrix", None)


def _array(tensor: torch.Tensor | None) -> NDArray[Any] | None:
    return None if tensor is None else as_array(tensor)
