"""Translates decoder layers into a program, for the CPU or a GPU, that shares their weights."""

from typing import TYPE_CHECKING, Any

from ktransformers.families.base import Family
from ktransformers.families.decoder import child
from ktransformers.operators.attention import KDeepseekV2Attention
from ktransformers.runtime.cpu import CpuProgram

if TYPE_CHECKING:
    from ktransformers.runtime.gpu.program import GpuProgram

Slice = Any  # of a register. Each kind of program has its own.


class Composer:
    """Takes modules for which `optimize.tiers` found no obstacle. Operators pass attributes on to what they replace."""

    def __init__(self, program: "CpuProgram | GpuProgram", family: type[Family], rotated_width: int) -> None:
        self.program = program
        self.family = family
        self.rotated_width = rotated_width
        self._hidden: Slice = program.hidden
        self._registers: dict[tuple[str, int], Slice] = {}

    def layers(self, decoder: Any, indices: range, with_norm: bool) -> None:
        for index in indices:
            self._layer(decoder.layers[index], is_last=index == indices[-1])
        if with_norm:
            self._norm(decoder.norm, self._hidden, self._hidden)

    def _layer(self, layer: Any, is_last: bool) -> None:
        program, hidden = self.program, self._hidden
        residual_factor = getattr(layer, "residual_multiplier", 1.0)
        normed = self._register("normed", hidden.width)

        self._norm(layer.input_layernorm, hidden, normed)
        attention = layer.self_attn
        attend = self._latent_attention if isinstance(attention, KDeepseekV2Attention) else self._grouped_attention
        attended = attend(attention, normed)
        if is_last:  # the cache has all that it needs
            program.drop_unwanted(attended)
        [update] = self._linears(attended, update=attention.o_proj)
        program.add(update, residual_factor)

        self._norm(layer.post_attention_layernorm, hidden, normed)
        block = child(layer, "mlp", "block_sparse_moe")
        if not hasattr(block, "experts"):
            return program.add(self._mlp(block, normed, "update"), residual_factor)

        updates = [self._submit_experts(block, normed)]
        if (shared := child(block, "shared_experts", "shared_expert")) is not None:  # a GPU does this meanwhile
            updates.append(self._mlp(shared, normed, "shared"))
            if hasattr(block, "shared_expert_gate"):
                program.gate(updates[-1], *self._linears(normed, shared_gate=block.shared_expert_gate))
        program.wait_experts(updates[0])
        for update in updates:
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
                self._norm(norm, normed_part, normed_part)
        if (limit := getattr(attention.config, "clip_qkv", None)) is not None:
            for projected in (queries, keys, values):
                program.clamp(projected, limit)
        for heads in (query_heads, keys.heads(width)):
            program.rotate(heads.columns(0, self.rotated_width), self.family.pairing(attention))

        window, sinks = self.family.window(attention), getattr(attention, "sinks", None)
        program.grouped_attention(
            query_heads, keys.heads(width), values.heads(width), attention.scaling, window, sinks, attended.heads(width)
        )
        if is_gated:
            program.gate(attended.heads(width), queries.heads(2 * width).columns(width, width))
        return attended

    def _latent_attention(self, attention: Any, normed: Slice) -> Slice:
        rank, plain, rotated = attention.kv_lora_rank, attention.qk_nope_head_dim, attention.qk_rope_head_dim
        if attention.q_lora_rank is None:
            queries, latents = self._linears(normed, queries=attention.q_proj, latents=attention.kv_a_proj_with_mqa)
        else:
            narrow, latents = self._linears(normed, narrow=attention.q_a_proj, latents=attention.kv_a_proj_with_mqa)
            self._norm(attention.q_a_layernorm, narrow, narrow)
            [queries] = self._linears(narrow, queries=attention.q_b_proj)
        queries = queries.heads(plain + rotated)
        self._norm(attention.kv_a_layernorm, latents.columns(0, rank), latents.columns(0, rank))
        for part in (queries.columns(plain, rotated), latents.columns(rank, rotated)):
            self.program.rotate(part, self.family.pairing(attention))

        attended = self._register("attended", attention.o_proj.in_features)
        self.program.latent_attention(queries, latents, attention, attended.heads(attention.v_head_dim))
        return attended

    def _submit_experts(self, block: Any, normed: Slice) -> Slice:
        router = child(block, "gate", "router")
        [logits], update = self._linears(normed, logits=router), self._register("update", normed.width)
        bias = getattr(router, "e_score_correction_bias", getattr(block, "e_score_correction_bias", None))
        self.program.route(logits, self.family.router_config(router), bias)
        self.program.submit_experts(normed, block.experts.backend)
        return update

    def _mlp(self, mlp: Any, normed: Slice, name: str) -> Slice:
        out = self._register(name, normed.width)
        if not self.program.fused_mlp(normed, mlp.gate_proj, mlp.up_proj, mlp.down_proj, out):
            gated, factors = self._linears(normed, gated=mlp.gate_proj, factors=mlp.up_proj)
            self.program.activate(gated, factors)
            self.program.linears(gated, [(mlp.down_proj, out)])
        return out

    def _linears(self, source: Slice, **linears: Any) -> list[Slice]:
        """Each one's result, in a register of that name."""
        results = [self._register(name, linear.weight.shape[0]) for name, linear in linears.items()]
        self.program.linears(source, list(zip(linears.values(), results, strict=True)))
        return results

    def _norm(self, norm: Any, source: Slice, out: Slice) -> None:
        epsilon = norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
        self.program.norm(source, norm.weight, epsilon, self.family.norm_offset, out)

    def _register(self, name: str, width: int) -> Slice:
        """All layers use the same ones."""
        if (name, width) not in self._registers:
            self._registers[name, width] = self.program.add_register(width, is_exact=name == "logits")
        return self._registers[name, width]
