"""The parts that families compose their layers from: norms, attention, MLPs and MoE blocks.

The modules are stock ones, or our operators, which pass attributes on to what they replace. While planning they have
no weights yet, so only their shapes and settings may be read here.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from ktransformers.runtime import rope
from ktransformers.runtime.experts.backend import Gating, RouterConfig, mlp_gating
from ktransformers.runtime.kv_cache.spec import CacheId, CacheSpec, PagedSpec, StateSpec
from ktransformers.runtime.program import (
    Experts,
    LatentWeights,
    Linear,
    Pairing,
    Program,
    Selection,
    Slice,
    Unsupported,
)

LANES = 16  # of the CPU's steps on whole rows

_RegisterKind = tuple[int, bool]  # its width, and whether it is exact


Norm = Any  # a stock RMS norm, which may have no `weight`


@dataclass(eq=False)
class BareLinear:
    """A matrix that is no module's whole `weight`, as a linear layer."""

    weight: torch.Tensor


class MLP(Protocol):
    """It has a `gate_proj` too, unless it is ungated."""

    up_proj: Linear
    down_proj: Linear
    act_fn: nn.Module


class GroupedModule(Protocol):
    q_proj: Linear
    k_proj: Linear
    v_proj: Linear | None  # without it, the values are `v_norm` of the keys as they are projected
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


class Indexer(Protocol):
    """Chooses what each token of sparse attention reads. Its keys are in `LayerBuilder.index_cache`."""

    @property
    def key_norm(self) -> Norm:
        """Its weights bound what is cached."""

    def cache_spec(self) -> CacheSpec:
        """From `index_cache_spec`."""

    def cache_keys(self, build: "LayerBuilder", x: Slice) -> None:
        """Only adds the tokens to its cache."""

    def select(self, build: "LayerBuilder", x: Slice, query_input: Slice) -> Selection:
        """Adds them, and selects into a `selection_register`. `query_input` is what attention's queries come from."""


def index_cache_spec(width: int, tokens_per_entry: int = 1, tail_width: int = 0) -> CacheSpec:
    """Of an indexer. One that pools its keys keeps `tail_width` columns for each token of the unfinished entry."""
    keys = PagedSpec(1, width, 0, tokens_per_row=tokens_per_entry, name="indexer")
    tail = StateSpec((tokens_per_entry, tail_width), kind="tail", key="indexer")
    return CacheSpec((keys,), (tail,) if tail_width else ())


@dataclass(frozen=True)
class GroupedAttention:
    """Grouped-query attention, with the options in the order in which they apply."""

    module: GroupedModule
    has_output_gate: bool = False  # each head's query is followed by a gate for its result
    gate_proj: Linear | None = None  # or this gives the gates: one for each head, or for each of its columns
    v_norm: Norm | None = None  # of each head
    q_norm: Norm | None = None  # of each head or of all together, as its size tells
    k_norm: Norm | None = None
    clip_qkv: float | None = None
    value_scale: float = 1.0
    layer_type: str | None = None  # if the model has RoPE tables for each
    window: int = 0
    sinks: torch.Tensor | None = None
    o_proj: Linear | None = None  # if the module has another name for it
    indexer: Indexer | None = None

    @property
    def value_proj(self) -> Linear:
        return self.module.k_proj if self.module.v_proj is None else self.module.v_proj

    @property
    def out_proj(self) -> Linear:
        return self.module.o_proj if self.o_proj is None else self.o_proj

    def cache_spec(self) -> CacheSpec:
        kv_heads = _out_width(self.module.k_proj) // self.module.head_dim
        value_width = _out_width(self.value_proj) // kv_heads
        return _with_indexer(PagedSpec(kv_heads, self.module.head_dim, value_width, self.window), self.indexer)


@dataclass(frozen=True)
class LatentAttention:
    """DeepSeek's multi-head latent attention (MLA)."""

    module: LatentModule
    pairing: Pairing | None  # None if it has no RoPE
    indexer: Indexer | None = None
    shares_selection: bool = False  # it has no indexer, and reads what the last one has selected

    @property
    def out_proj(self) -> Linear:
        return self.module.o_proj

    def cache_spec(self) -> CacheSpec:
        latents = PagedSpec(1, self.module.kv_lora_rank, self.module.qk_rope_head_dim, is_latent=True)
        return _with_indexer(latents, self.indexer)


class LinearAttention(Protocol):
    """One of those in linear_attention.py."""

    @property
    def out_proj(self) -> Linear: ...

    def cache_spec(self) -> CacheSpec: ...

    def compose(self, build: "LayerBuilder", x: Slice, attended: Slice) -> None:
        """All the steps before `out_proj`."""


@runtime_checkable
class CustomAttention(LinearAttention, Protocol):
    """It composes its own steps too, but has a paged cache."""

    def cached_rows(self, build: "LayerBuilder", x: Slice) -> tuple[Slice, Slice | None]: ...


PagedAttention = GroupedAttention | LatentAttention | CustomAttention
Attention = PagedAttention | LinearAttention


@dataclass(frozen=True)
class Moe:
    experts: Experts
    router: Linear
    config: RouterConfig
    bias: torch.Tensor | None = None  # for the choice of experts, and not for their weights
    shared_expert: MLP | None = None
    shared_gate: Linear | None = None
    shared_gating: Gating | None = None  # if the shared expert does more than its `act_fn` says
    expert_scales: torch.Tensor | None = None  # of each one's weight
    latent_projections: tuple[Linear, Linear] | None = None  # to the routed experts' own width, and back
    experts_by_token: torch.Tensor | None = None  # [vocabulary, top_k]: with it, the router only weighs the experts


class LayerBuilder:
    """Adds the parts' steps to a program. Each returns a register that all layers share, so use it before the next."""

    def __init__(
        self, program: Program, rotary: nn.Module | None, norm_offset: float, last_attending: int | None
    ) -> None:
        """After the attention of layer `last_attending`, only the output rows are computed."""
        if program.hidden.width % LANES:
            raise Unsupported(f"the hidden size is no multiple of {LANES}")
        self.program, self.rotary, self._norm_offset = program, rotary, norm_offset
        self._last_attending = last_attending
        self._registers: dict[_RegisterKind, list[Slice]] = defaultdict(list)
        self._lasting: dict[tuple[str, _RegisterKind], Slice] = {}
        self._selection: Selection | None = None  # the last indexer's
        self.start_layer(0)
        if last_attending is None:
            program.keep_output_rows()

    def start_layer(self, index: int) -> None:
        """Its registers may be those that another kind of layer has under other names."""
        self.layer = index
        self._names: dict[_RegisterKind, list[str]] = defaultdict(list)

    @property
    def index_cache(self) -> CacheId:
        return self.layer, 1

    @property
    def index_tail(self) -> CacheId:
        return self.layer, 0

    def norm(self, norm: Norm, source: Slice | None = None, out: Slice | None = None) -> Slice:
        """By default from the hidden states, and into a register of its own."""
        source = source or self.program.hidden
        out = out or self.register("normed", source.width)
        self.program.norm(source, getattr(norm, "weight", None), epsilon_of(norm), self._norm_offset, out)
        return out

    def add(self, *updates: Slice, factor: float = 1.0, to: Slice | None = None) -> None:
        """By default to the hidden states."""
        for update in updates:
            self.program.add(update, factor, to or self.program.hidden)

    def attention(self, attention: Attention, x: Slice) -> Slice:
        attended = self.register("attended", attention.out_proj.weight.shape[1])
        if isinstance(attention, LatentAttention):
            self._latent(attention, x, attended)
        elif isinstance(attention, GroupedAttention):
            self._grouped(attention, x, attended)
        else:
            attention.compose(self, x, attended)
        self.end_attention(attended)
        return self.linears(attended, update=attention.out_proj)[0]

    def end_attention(self, attended: Slice) -> None:
        """Once the layer's cache has all that it needs. A `CustomAttention` may call it early, with its own result."""
        if self.layer == self._last_attending:
            self.program.keep_output_rows(attended, *self._lasting.values())
            self._last_attending = None

    def cached_rows(self, attention: PagedAttention, x: Slice) -> tuple[Slice, Slice | None]:
        """Only what attention would add to its first cache: the keys and the values, or MLA's latents.

        An indexer's cache is filled on the way.
        """
        if isinstance(attention, CustomAttention):
            return attention.cached_rows(self, x)
        if attention.indexer is not None:
            attention.indexer.cache_keys(self, x)
        if isinstance(attention, GroupedAttention):
            found = self._project(attention, x, with_queries=False)
            return found["keys"], found["values"]
        [latents] = self.linears(x, latents=attention.module.kv_a_proj_with_mqa)
        self._prepare_latents(attention, latents)
        return latents, None

    def mlp(self, mlp: MLP, x: Slice, name: str = "update", gating: Gating | None = None) -> Slice:
        """Pass the `gating` if it is more than the MLP's `act_fn` says."""
        gate_proj = getattr(mlp, "gate_proj", None)
        if (gating := gating or mlp_gating(mlp.act_fn, has_gate=gate_proj is not None)) is None:
            raise Unsupported("has an activation without a kernel", mlp)
        return self.feed_forward(x, gate_proj, mlp.up_proj, mlp.down_proj, gating, name)

    def feed_forward(
        self,
        x: Slice,
        gate_proj: Linear | None,
        up_proj: Linear,
        down_proj: Linear,
        gating: Gating,
        name: str = "update",
    ) -> Slice:
        """An MLP from its parts."""
        if _out_width(up_proj) % LANES:
            raise Unsupported(f"is no multiple of {LANES} wide", up_proj)
        out = self.register(name, x.width)
        if not self.program.fused_mlp(x, gate_proj, up_proj, down_proj, gating, out):
            if gate_proj is None:
                gate = up = self.linears(x, up=up_proj)[0]
            else:
                gate, up = self.linears(x, gate=gate_proj, up=up_proj)
            self.program.activate(gate, up, gating)
            self.program.linears(gate, [(down_proj, out)])
        return out

    def moe(self, moe: Moe, x: Slice) -> list[Slice]:
        """The routed experts' result, and then the shared one's."""
        self.submit_experts(moe, x)
        shared = []
        if moe.shared_expert is not None:  # a GPU computes this meanwhile
            shared.append(self.mlp(moe.shared_expert, x, "shared", moe.shared_gating))
            if moe.shared_gate is not None:
                self.program.gate(*shared, *self.linears(x, shared_gate=moe.shared_gate))
        return [self.wait_experts(moe), *shared]

    def submit_experts(self, moe: Moe, x: Slice, router_input: Slice | None = None) -> None:
        """The routed ones. Steps up to `wait_experts` may overlap with them, and must leave `x` alone."""
        [logits] = self.linears(router_input or x, logits=moe.router)
        self.program.route(logits, moe.config, moe.bias, moe.expert_scales, moe.experts_by_token)
        if moe.latent_projections:
            [x] = self.linears(x, latent=moe.latent_projections[0])
        self.program.submit_experts(x, moe.experts)

    def wait_experts(self, moe: Moe) -> Slice:
        update = self.register("update", moe.router.weight.shape[1])
        if moe.latent_projections is None:
            self.program.wait_experts(update)
        else:
            self.program.wait_experts(routed := self.register("routed", _out_width(moe.latent_projections[0])))
            self.program.linears(routed, [(moe.latent_projections[1], update)])
        return update

    def linears(self, x: Slice, **linears: Linear) -> list[Slice]:
        """Each one's result, in a register of that name."""
        results = [self.register(name, _out_width(linear)) for name, linear in linears.items()]
        self.program.linears(x, list(zip(linears.values(), results, strict=True)))
        return results

    def register(self, name: str, width: int, is_exact: bool = False) -> Slice:
        kind = width, is_exact or name == "logits"
        names, registers = self._names[kind], self._registers[kind]
        if name not in names:
            names.append(name)
        if len(registers) < len(names):
            registers.append(self.program.add_register(*kind))
        return registers[names.index(name)]

    def lasting_register(self, name: str, width: int, is_exact: bool = False) -> Slice:
        """No other name shares it. So it keeps its values from layer to layer, and past the last attention."""
        if (key := (name, (width, is_exact))) not in self._lasting:
            self._lasting[key] = self.program.add_register(width, is_exact)
        return self._lasting[key]

    def selection_register(self, entries: int, heads: int = 1) -> Slice:
        return self.lasting_register("selection", heads * entries, is_exact=True).heads(entries)

    def rotate(self, heads: Slice, layer_type: str | None = None) -> None:
        """Llama's RoPE, of as many of each head's first columns as the model has frequencies for."""
        if self.rotary is not None:
            rotated = 2 * len(rope.inverse_frequencies(self.rotary, layer_type))
            self.program.rotate(heads.columns(0, rotated), Pairing.HALVES, layer_type)

    def _grouped(self, attention: GroupedAttention, x: Slice, attended: Slice) -> None:
        program, module, width = self.program, attention.module, attention.module.head_dim
        selection = None if attention.indexer is None else attention.indexer.select(self, x, x)
        found = self._project(attention, x, with_queries=True)
        qkv = found["queries"].columns(0, width), found["keys"], found["values"]
        results = attended.heads(found["values"].width)
        program.grouped_attention(qkv, (self.layer, 0), module.scaling, attention.sinks, results, selection)
        if attention.has_output_gate:
            program.gate(results, found["queries"].columns(width, width))
        if gates := found.get("gates"):
            program.gate(results, gates.heads(gates.width // results.count))

    def _project(self, attention: GroupedAttention, x: Slice, with_queries: bool) -> dict[str, Slice]:
        """By name, the heads that attention takes. A head of the queries ends with its output gate, if it has one."""
        program, module, width = self.program, attention.module, attention.module.head_dim
        linears = {
            "queries": module.q_proj if with_queries else None,
            "keys": module.k_proj,
            "values": module.v_proj,
            "gates": attention.gate_proj if with_queries else None,
        }
        present = {name: linear for name, linear in linears.items() if linear is not None}
        found = dict(zip(present, self.linears(x, **present), strict=True))
        all_keys, all_values = found["keys"], self.register("values", _out_width(attention.value_proj))
        keys = found["keys"] = all_keys.heads(width)
        values = found["values"] = all_values.heads(all_values.width // keys.count)
        turning = [(attention.k_norm, all_keys, keys)]
        if all_queries := found.get("queries"):
            found["queries"] = all_queries.heads(2 * width if attention.has_output_gate else width)
            turning.insert(0, (attention.q_norm, all_queries, found["queries"].columns(0, width)))

        if attention.v_norm is not None:
            self.norm(attention.v_norm, keys if module.v_proj is None else values, values)
        for norm, whole, heads in turning:
            if norm is not None:
                part = heads if len(norm.weight) == width else whole
                self.norm(norm, part, part)
        if attention.clip_qkv is not None:
            for whole in (*(whole for _, whole, _ in turning), all_values):
                program.clamp(whole, attention.clip_qkv)
        if attention.value_scale != 1:
            program.scale(values, attention.value_scale)
        for _, _, heads in turning:
            self.rotate(heads, attention.layer_type)
        return found

    def _latent(self, attention: LatentAttention, x: Slice, attended: Slice) -> None:
        module = attention.module
        nope, rotated = module.qk_nope_head_dim, module.qk_rope_head_dim
        if module.q_lora_rank is None:
            narrow = x
            queries, latents = self.linears(x, queries=module.q_proj, latents=module.kv_a_proj_with_mqa)
        else:
            narrow, latents = self.linears(x, narrow=module.q_a_proj, latents=module.kv_a_proj_with_mqa)
            [queries] = self.linears(self.norm(module.q_a_layernorm, narrow, narrow), queries=module.q_b_proj)
        if attention.indexer is not None:
            self._selection = attention.indexer.select(self, x, narrow)
        elif not attention.shares_selection:
            self._selection = None
        elif self._selection is None:
            raise Unsupported("shares the selection of a layer that is not native with it", module)
        queries = queries.heads(nope + rotated)
        self._prepare_latents(attention, latents, queries)
        results = attended.heads(module.v_head_dim)
        self.program.latent_attention(queries, latents, (self.layer, 0), module, results, self._selection)

    def _prepare_latents(self, attention: LatentAttention, latents: Slice, *queries: Slice) -> None:
        """Norms the latent, and rotates the RoPE key together with that part of each of the queries' heads."""
        module, rank = attention.module, attention.module.kv_lora_rank
        self.norm(module.kv_a_layernorm, latents.columns(0, rank), latents.columns(0, rank))
        if attention.pairing is not None:
            for whole in (*queries, latents):
                part = whole.columns(whole.width - module.qk_rope_head_dim, module.qk_rope_head_dim)
                self.program.rotate(part, attention.pairing, None)


def epsilon_of(norm: Norm) -> float:
    return vars(norm)["variance_epsilon" if "variance_epsilon" in vars(norm) else "eps"]


def _with_indexer(first: PagedSpec, indexer: Indexer | None) -> CacheSpec:
    others = CacheSpec() if indexer is None else indexer.cache_spec()
    return CacheSpec((first, *others.paged), others.states)


def _out_width(linear: Linear) -> int:
    return linear.weight.shape[0]
