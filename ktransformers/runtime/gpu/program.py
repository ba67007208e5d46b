"""A span of native layers on a GPU, as a list of steps over Triton kernels. That is cheap enough for prefill.

Decode is bound by the number of launches, so each new step takes over those before it that its kernel can also do.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import astuple, replace

import torch

from ktransformers.kernels.gpu import recurrent, residual_streams
from ktransformers.kernels.gpu.activation import apply_gating, apply_sigmoid
from ktransformers.kernels.gpu.attention import GroupedShape, LatentShape, Shape
from ktransformers.kernels.gpu.causal_conv import causal_conv
from ktransformers.kernels.gpu.gate import GateActivation, ngram_gate
from ktransformers.kernels.gpu.handoff import Handoff
from ktransformers.kernels.gpu.inputs import InputLayout
from ktransformers.kernels.gpu.norm import RmsNorm, layer_norm
from ktransformers.kernels.gpu.routing import FUSED_TOKENS
from ktransformers.kernels.gpu.sparse import checks, indexer
from ktransformers.runtime.cpu_program import CpuProgram
from ktransformers.runtime.experts.backend import Gating, RouterConfig
from ktransformers.runtime.experts.hybrid import HybridExperts
from ktransformers.runtime.gpu import sparse_steps, steps
from ktransformers.runtime.gpu.frame import Frame
from ktransformers.runtime.gpu.steps import AttentionInput, Producer, Step, Weights
from ktransformers.runtime.gpu_resources import GpuResources
from ktransformers.runtime.kv_cache.spec import CacheId, CacheSpec
from ktransformers.runtime.program import (
    Compressor,
    Conv,
    Decay,
    EntryRope,
    Experts,
    GatedNorm,
    HyperConnection,
    LatentWeights,
    Linear,
    NGrams,
    Pairing,
    Program,
    ScanWeights,
    Selection,
    Slice,
    rope_columns,
)


class GpuProgram(Program):
    """Registers are bf16, but for the exact ones."""

    def __init__(self, resources: GpuResources, hidden_size: int, specs: Mapping[int, CacheSpec]) -> None:
        self.specs = specs
        self.caches = {(layer, n): each for layer, spec in specs.items() for n, each in enumerate(spec.paged)}
        states = {(layer, n): each for layer, spec in specs.items() for n, each in enumerate(spec.states)}
        self.states = [key for key, each in states.items() if each.kind != "ids"]
        self.histories = [key for key, each in states.items() if each.kind == "ids"]  # which lie in RAM
        self.steps: list[Step] = []
        self.registers: list[tuple[int, torch.dtype]] = []
        self.shapes: set[Shape] = set()  # of its dense attention steps
        self.sparse_windows: set[int] = set()  # of the caches that the kernels of sparse attention read
        self.sparse_checks: list[checks.Check] = []  # of those kernels, at its sizes
        self.lookups: list[tuple[CpuProgram, Slice]] = []  # that fill a register each, before the steps run
        self.routes_by_token = False
        self.rope: dict[str | None, range] = {}
        self.hybrids: list[HybridExperts] = []
        self.handoff: Handoff | None = None
        self.hidden = self.output = self.add_register(hidden_size, is_exact=True)
        self._residual_experts: set[HybridExperts] = set()  # whose result is added to `hidden` as it is
        self._gpu, self._deferred = resources.gpu, resources.setup.deferred_experts
        self._cpu = resources.cpu
        self._entry_tables: dict[Hashable, tuple[Slice, Slice]] = {}
        self._topk: tuple[Slice, Slice] | None = None  # the registers of ids and weights
        self._arrivals = torch.zeros(FUSED_TOKENS, dtype=torch.int32, device=self._gpu.device)  # for the routers
        self._producers: dict[int, Producer] = {}  # of the registers that no other step has changed since

    @property
    def rope_columns(self) -> int:
        return sum(map(len, self.rope.values()))

    def add_register(self, width: int, is_exact: bool = False) -> Slice:
        return self._add_register(width, torch.float32 if is_exact else torch.bfloat16)

    def norm(self, source: Slice, weight: torch.Tensor | None, epsilon: float, offset: float, out: Slice) -> None:
        if weight is None:
            weight, offset = torch.zeros(source.width, dtype=torch.bfloat16, device=self._gpu.device), 1.0
        if weight.numel() > source.width:
            weight = weight.view(source.count, source.width)
        is_whole = all(self._is_whole(each) and each.count == 1 for each in (source, out))
        step = steps.Norm(source, RmsNorm(weight, float(epsilon), float(offset)), out, is_whole)
        if is_whole and isinstance(add := self._last, steps.Add) and add.sums.register == source.register:
            step.add = add
            self._take_over_last(step)
        self._append(step, out)
        if is_whole:
            self._producers[out.register] = step

    def layer_norm(self, values: Slice, weight: torch.Tensor, bias: torch.Tensor, epsilon: float) -> None:
        self._call(lambda frame: layer_norm(self._gpu, frame.heads(values), weight, bias, epsilon), values)

    def gated_norm(self, values: Slice, gate: Slice, norm: GatedNorm) -> None:
        activation: GateActivation = "sigmoid" if norm.is_sigmoid else "silu"
        rms_norm = RmsNorm(norm.weight, float(norm.epsilon), 0.0)
        self._produce(steps.Gate(values, gate, values, activation, rms_norm, norm.norm_before_gate))

    def linears(self, source: Slice, linears: Sequence[tuple[Linear, Slice]]) -> None:
        weights, outs = [_weights(linear) for linear, _ in linears], [out for _, out in linears]
        self._append(steps.Linears(source, self._shuffled(source, _layouts(weights)), weights, outs), *outs)

    def grouped_linear(self, groups: Slice, linear: Linear, out: Slice) -> None:
        self._append(steps.GroupedLinear(groups, _weights(linear).matrix, out), out)

    def clamp(self, values: Slice, limit: float) -> None:
        self._call(lambda frame: frame.rows(values).clamp_(-limit, limit), values)

    def scale(self, values: Slice, factor: float | torch.Tensor) -> None:
        self._call(lambda frame: frame.heads(values).mul_(factor), values)

    def multiply(self, left: Slice, right: Slice, out: Slice) -> None:
        self._produce(steps.Gate(left, right, out, "identity"))

    def rotate(self, values: Slice, pairing: Pairing, layer_type: str | None, is_inverse: bool = False) -> None:
        self._append(steps.Rotate(values, pairing, rope_columns(self.rope, layer_type, values), is_inverse), values)

    def cache_rows(self, keys: Slice, values: Slice | None, cache: CacheId) -> None:
        [prepared] = self._attention_inputs(keys)
        self._append(sparse_steps.CacheRows(cache, None, prepared, values), keys)

    def compress(
        self, values: Slice, gates: Slice | None, compressor: Compressor, tail: CacheId, cache: CacheId
    ) -> None:
        self._read_sparsely(cache)
        tables = self._tables_for_entries(compressor.rope, cache) if compressor.rope else None
        sizes = values.count * values.width, self.caches[cache].tokens_per_row, compressor.overlaps
        gating = gates is not None, compressor.position_bias is not None
        self.sparse_checks.append(
            checks.CompressorCheck(*sizes, *gating, len(tables) if isinstance(tables, range) else 0)
        )
        self._append(sparse_steps.Compress(values, gates, compressor, tail, cache, tables))

    def select(self, queries: Slice, head_weights: Slice | None, cache: CacheId, out: Slice) -> None:
        def choose(frame: Frame) -> None:
            inputs = frame.heads(queries), frame.heads(head_weights) if head_weights else None
            indexer.select(self._gpu, *inputs, frame.paged(cache), frame.longest, frame.heads(out))

        sizes = queries.count, queries.width, out.width, self.caches[cache].tokens_per_row
        self.sparse_checks.append(checks.IndexerCheck(*sizes, is_weighted=head_weights is not None))
        self._read_sparsely(cache)
        self._call(choose, out)

    def select_blocks(self, queries: Slice, cache: CacheId, block_size: int, local_blocks: int, out: Slice) -> None:
        def choose(frame: Frame) -> None:
            inputs = frame.heads(queries), frame.paged(cache), frame.longest
            indexer.select_blocks(self._gpu, *inputs, block_size, local_blocks, frame.heads(out))

        self.sparse_checks.append(
            checks.BlockIndexerCheck(queries.count, queries.width, out.width, block_size, local_blocks)
        )
        self._read_sparsely(cache)
        self._call(choose, out)

    def grouped_attention(
        self,
        qkv: tuple[Slice, Slice, Slice],
        cache: CacheId,
        scale: float,
        sinks: torch.Tensor | None,
        out: Slice,
        selection: Selection | None = None,
    ) -> None:
        queries, keys, values = qkv
        if selection:
            self._cache_for_gathering(cache, queries, keys, values)
            self._check_attention(queries.count, keys.count, (keys.width, 0, values.width), selection)
            return self._append(sparse_steps.AttendSelected(queries, cache, selection, scale, sinks, out), out)
        sizes = queries.count, keys.count, keys.width
        shape = GroupedShape(
            *sizes, float(scale), self.caches[cache].window, sinks is not None, value_width=values.width
        )
        prepared_queries, prepared_keys = self._attention_inputs(queries, keys)
        step = steps.AttendGrouped(shape, cache, prepared_queries, prepared_keys, values, sinks, out)
        self.shapes.add(shape)
        self._produce(step, queries, keys)

    def latent_attention(
        self,
        queries: Slice,
        latents: Slice,
        cache: CacheId,
        mla: LatentWeights,
        out: Slice,
        selection: Selection | None = None,
    ) -> None:
        spec, up = self.caches[cache], mla.kv_b_proj.weight.unflatten(0, (queries.count, -1))
        shape = LatentShape(queries.count, spec.key_width, spec.value_width, mla.scaling)
        turning = queries.columns(queries.width - shape.rope, shape.rope) if shape.rope else None
        if selection or turning is None:  # the dense kernels need a RoPE key
            self._cache_for_gathering(cache, turning or queries, latents, None)
            self._check_attention(queries.count, 1, (shape.rank, shape.rope, 0), selection)
            step = sparse_steps.AttendSelectedLatents(queries, shape.rope, cache, selection, up, mla.scaling, out)
            return self._append(step, out)
        rope_queries, prepared = self._attention_inputs(turning, latents)
        self.shapes.add(shape)
        self._append(steps.AttendLatent(shape, cache, queries, rope_queries, prepared, up, out), queries, latents, out)

    def compressed_attention(
        self,
        queries: Slice,
        keys: Slice,
        cache: CacheId,
        compressed: CacheId | None,
        entries: Slice | None,
        scale: float,
        sinks: torch.Tensor,
        out: Slice,
    ) -> None:
        self._cache_for_gathering(cache, queries, keys, None)
        if compressed:
            self._read_sparsely(compressed)
        window, size = self.caches[cache].window, self.caches[compressed].tokens_per_row if compressed else 0
        sizes = queries.count, keys.count, (keys.width, 0, 0), entries.width if entries else 0
        self.sparse_checks.append(checks.AttentionCheck(*sizes, tokens_per_row=size, window=window))
        self._append(sparse_steps.AttendCompressed(queries, cache, window, compressed, entries, scale, sinks, out), out)

    def causal_conv(self, parts: Sequence[Slice], conv: Conv, has_silu: bool, state: CacheId) -> None:
        weights = conv.weight.contiguous(), conv.bias

        def convolve(frame: Frame) -> None:
            causal_conv(self._gpu, [frame.heads(part) for part in parts], *weights, has_silu, frame.state(state))

        self._call(convolve, *parts)

    def dilated_conv(self, values: Slice, conv: Conv, dilation: int, state: CacheId) -> None:
        weights = conv.weight.contiguous(), conv.bias

        def convolve(frame: Frame) -> None:
            causal_conv(self._gpu, [frame.heads(values)], *weights, True, frame.state(state), dilation)

        self._call(convolve, values)

    def delta_rule(
        self, qkv: tuple[Slice, Slice, Slice], dt: Slice, beta: Slice, decay: Decay, state: CacheId, out: Slice
    ) -> None:
        def update(frame: Frame) -> None:
            inputs = tuple(map(frame.heads, qkv)), frame.heads(dt), frame.heads(beta)
            weights, results = (decay.A_log, decay.dt_bias), (frame.state(state), frame.heads(out))
            recurrent.delta_rule(self._gpu, *inputs, *weights, *results, decay.lower_bound)

        self._call(update, out)

    def selective_scan(
        self, xbc: tuple[Slice, Slice, Slice], dt: Slice, weights: ScanWeights, state: CacheId, out: Slice
    ) -> None:
        def scan(frame: Frame) -> None:
            inputs = tuple(map(frame.heads, xbc)), frame.heads(dt), *weights.decay[:2], weights.D, weights.dt_limit
            recurrent.selective_scan(self._gpu, *inputs, frame.state(state), frame.heads(out))

        self._call(scan, out)

    def route(
        self,
        logits: Slice,
        config: RouterConfig,
        bias: torch.Tensor | None,
        expert_scales: torch.Tensor | None,
        experts_by_token: torch.Tensor | None = None,
    ) -> None:
        if self._topk is None:
            self._topk = self._add_register(config.top_k, torch.int32), self.add_register(config.top_k, True)
        self.routes_by_token |= experts_by_token is not None
        step = steps.Route(logits, config, bias, expert_scales, experts_by_token, self._topk, self._arrivals)
        if isinstance(last := self._last, steps.Linears) and list(last.outs) == [logits] and not last.weights[0].packed:
            step.router = last
            self._take_over_last(step)
        self._append(step)

    def submit_experts(self, source: Slice, experts: Experts) -> None:
        backend = experts.backend
        assert self._topk is not None
        assert isinstance(backend, HybridExperts)  # other backends work for a GPU as its CPU side
        (ids, weights), layout = self._topk, self._shuffled(source, backend.input_layouts)
        self.hybrids.append(backend)
        handoff, index = backend.handoff(ids.width), len(self.hybrids) - 1
        self.handoff = handoff or self.handoff

        def submit(frame: Frame) -> None:
            defers = frame.is_decoding and self._can_defer(index, ids.width)
            inputs = frame.activations(source, layout), frame.rows(ids), frame.rows(weights)
            frame.pending = backend.start(*inputs, self._deferred if defers else 0, may_stream=not frame.is_decoding)

        self._append(steps.Call(submit, involves_cpu=bool(handoff)))

    def wait_experts(self, out: Slice) -> None:
        assert self._topk is not None
        backend = self.hybrids[-1]
        self._append(steps.WaitExperts(backend, out, involves_cpu=bool(backend.handoff(self._topk[0].width))), out)

    def fused_mlp(
        self, source: Slice, gate: Linear | None, up: Linear, down: Linear, gating: Gating, out: Slice
    ) -> bool:
        gate_up, last = [_weights(each) for each in (gate, up) if each is not None], _weights(down).packed
        if last:
            layout = self._shuffled(source, _layouts(gate_up))
            self._append(steps.Mlp(source, layout, gate_up, astuple(gating), last, out), out)
        return last is not None

    def activate(self, gate: Slice, up: Slice, gating: Gating) -> None:
        self._call(lambda frame: apply_gating(self._gpu, frame.rows(gate), frame.rows(up), astuple(gating)), gate)

    def gate(self, values: Slice, logits: Slice) -> None:
        self._produce(steps.Gate(values, logits, values, "sigmoid"))

    def add(self, values: Slice, factor: float, sums: Slice) -> None:
        step, last = steps.Add(sums, factor, [values]), self._last
        if isinstance(last, steps.Add) and (last.sums.register, last.factor) == (sums.register, factor):
            step.updates, step.experts = [*last.updates, values], last.experts
            self._take_over_last(step)
        elif isinstance(last, steps.WaitExperts) and last.out is values:
            step.updates, step.experts = [], last.backend
            if sums.register == self.hidden.register:
                self._residual_experts.add(last.backend)
            self._take_over_last(step)
        self._append(step, sums)

    def sigmoid(self, values: Slice, input_scale: float, factor: float) -> None:
        self._call(lambda frame: apply_sigmoid(self._gpu, frame.heads(values), input_scale, factor), values)

    def silu(self, values: Slice, input_scale: float) -> None:
        self._call(lambda frame: apply_sigmoid(self._gpu, frame.heads(values), input_scale, 1, is_silu=True), values)

    def copy(self, source: Slice, out: Slice) -> None:
        self._call(lambda frame: frame.heads(out).copy_(frame.heads(source)), out)

    def hyper_connection(self, streams: Slice, connection: HyperConnection, mixes: Slice | None, out: Slice) -> None:
        def connect(frame: Frame) -> None:
            results = frame.heads(mixes) if mixes else None, frame.heads(out)
            residual_streams.hyper_connection(self._gpu, frame.heads(streams), *connection, *results)

        self._call(connect, out, *filter(None, [mixes]))

    def mean_of_streams(self, streams: Slice, out: Slice) -> None:
        self._call(lambda frame: residual_streams.mean_of_streams(self._gpu, *map(frame.heads, (streams, out))), out)

    def update_streams(self, streams: Slice, update: Slice, weights: Slice, mix: Slice | None) -> None:
        def apply(frame: Frame) -> None:
            views = frame.heads(streams), frame.heads(update), frame.heads(weights), frame.heads(mix) if mix else None
            residual_streams.update_streams(self._gpu, *views)

        self._call(apply, streams)

    def ngram_embedding(self, ngrams: NGrams, history: CacheId, out: Slice) -> None:
        """The CPU looks the rows up beforehand, into a register that no step shares."""
        layer, rows = history[0], self.add_register(out.width)
        lookup = CpuProgram(self._cpu, out.width, {layer: replace(self.specs[layer], paged=())})
        lookup.ngram_embedding(ngrams, history, lookup.hidden)
        lookup.keep_output_rows()
        self.lookups.append((lookup, rows))
        self.copy(rows, out)

    def ngram_gate(self, keys: Slice, queries: Slice, value: Slice) -> None:
        self._call(lambda frame: ngram_gate(self._gpu, *map(frame.heads, (keys, queries, value))), keys)

    def keep_output_rows(self, *still_needed: Slice) -> None:
        """Not worth a second set of registers here."""

    def set_output(self, out: Slice, head_input: Slice | None = None) -> None:
        """A GPU's program has no head."""
        self.output = out

    @property
    def _last(self) -> Step | None:
        return self.steps[-1] if self.steps else None

    def _take_over_last(self, step: Step) -> None:
        """Removes the last step, whose work `step` now does."""
        step.involves_cpu = self.steps.pop().involves_cpu

    def _append(self, step: Step, *changed: Slice) -> None:
        self.steps.append(step)
        for each in changed:
            self._producers.pop(each.register, None)

    def _produce(self, step: Producer, *spoiled: Slice) -> None:
        self._append(step, *spoiled, step.out)
        if self._is_whole(step.out):
            self._producers[step.out.register] = step

    def _call(self, work: Callable[[Frame], object], *changed: Slice) -> None:
        self._append(steps.Call(work), *changed)

    def _can_defer(self, index: int, top_k: int) -> bool:
        """The CPU adds what is deferred to its next job. That must be the next MoE block's, and go to the same sum."""
        pair = self.hybrids[index : index + 2]
        return len(pair) == 2 and self._residual_experts.issuperset(pair) and pair[1].handoff(top_k) is not None

    def _read_sparsely(self, cache: CacheId) -> None:
        self.sparse_windows.add(self.caches[cache].window)

    def _check_attention(
        self, heads: int, kv_heads: int, widths: tuple[int, int, int], selection: Selection | None
    ) -> None:
        selected = (selection.entries.width, selection.entries.count, *selection[1:]) if selection else ()
        self.sparse_checks.append(checks.AttentionCheck(heads, kv_heads, widths, *selected))

    def _cache_for_gathering(self, cache: CacheId, queries: Slice, keys: Slice, values: Slice | None) -> None:
        prepared_queries, prepared_keys = self._attention_inputs(queries, keys)
        self._append(sparse_steps.CacheRows(cache, prepared_queries, prepared_keys, values), queries, keys)
        self._read_sparsely(cache)

    def _tables_for_entries(self, turn: EntryRope, cache: CacheId) -> range | tuple[Slice, Slice]:
        """All compressors with one size of entry and one type of layer share theirs."""
        pairs = len(turn.inverse_frequencies)
        if turn.follows_tables:
            return rope_columns(self.rope, turn.layer_type, Slice(0, 2 * pairs))
        if (key := (self.caches[cache].tokens_per_row, turn.layer_type)) not in self._entry_tables:
            tables = self._entry_tables[key] = self.add_register(pairs, True), self.add_register(pairs, True)
            frequencies = turn.inverse_frequencies.to(self._gpu.device, torch.float32)
            self._append(sparse_steps.MakeEntryTables(cache, frequencies, turn.scaling, tables))
        return self._entry_tables[key]

    def _attention_inputs(self, *heads: Slice) -> list[AttentionInput]:
        inputs = [AttentionInput(each) for each in heads]
        while (last := self._last) and any(each.absorb(last) for each in inputs):
            self.steps.pop()
        return inputs

    def _shuffled(self, source: Slice, wanted: Iterable[InputLayout]) -> InputLayout | None:
        """The layout in which the register's producer writes it too: the first that a reader wants and it can."""
        producer = self._producers.get(source.register)
        if producer and producer.layout is None:
            possible = (each for each in wanted if each.takes_blocks_of(producer.out.width) and not each.is_identity)
            producer.layout = next(possible, None)
        return producer.layout if producer else None

    def _is_whole(self, part: Slice) -> bool:
        return part.count * part.width == self.registers[part.register][0]

    def _add_register(self, width: int, dtype: torch.dtype) -> Slice:
        self.registers.append((width, dtype))
        return Slice(len(self.registers) - 1, width)


def _weights(linear: Linear) -> Weights:
    return Weights(getattr(linear.weight, "matrix", linear.weight), getattr(linear, "bias", None))


def _layouts(weights: Iterable[Weights]) -> list[InputLayout]:
    return [each.packed.matrix.layout for each in weights if each.packed]
