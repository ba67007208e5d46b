"""A span of native layers on a GPU, as a list of steps over Triton kernels. That is cheap enough for prefill.

Decode is bound by the number of launches, so each new step takes over those before it that its kernel can also do.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple

import torch

from ktransformers.kernels.gpu import recurrent
from ktransformers.kernels.gpu.activation import apply_gating
from ktransformers.kernels.gpu.attention import GroupedShape, LatentShape, Shape
from ktransformers.kernels.gpu.causal_conv import causal_conv
from ktransformers.kernels.gpu.gate import GateActivation
from ktransformers.kernels.gpu.handoff import Handoff
from ktransformers.kernels.gpu.inputs import InputLayout
from ktransformers.kernels.gpu.norm import RmsNorm
from ktransformers.kernels.gpu.routing import FUSED_TOKENS
from ktransformers.runtime.experts.backend import Gating, RouterConfig
from ktransformers.runtime.experts.hybrid import HybridExperts
from ktransformers.runtime.gpu import steps
from ktransformers.runtime.gpu.frame import Frame
from ktransformers.runtime.gpu.steps import AttentionInput, Producer, Step, Weights
from ktransformers.runtime.gpu_resources import GpuResources
from ktransformers.runtime.kv_cache.spec import CacheId, CacheSpec
from ktransformers.runtime.program import (
    Conv,
    Decay,
    Experts,
    GatedNorm,
    LatentWeights,
    Linear,
    Pairing,
    Program,
    ScanWeights,
    Slice,
    rope_columns,
)


class GpuProgram(Program):
    """Registers are bf16, but for the exact ones."""

    def __init__(self, resources: GpuResources, hidden_size: int, specs: Mapping[int, CacheSpec]) -> None:
        self.specs = specs
        self.caches = {(layer, n): each for layer, spec in specs.items() for n, each in enumerate(spec.paged)}
        self.states = [(layer, n) for layer, spec in specs.items() for n in range(len(spec.states))]
        self.steps: list[Step] = []
        self.registers: list[tuple[int, torch.dtype]] = []
        self.shapes: set[Shape] = set()  # of its attention steps
        self.rope: dict[str | None, range] = {}
        self.hybrids: list[HybridExperts] = []
        self.handoff: Handoff | None = None
        self.hidden = self.add_register(hidden_size, is_exact=True)
        self._residual_experts: set[HybridExperts] = set()  # whose result is added to `hidden` as it is
        self._gpu, self._deferred = resources.gpu, resources.setup.deferred_experts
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
        is_whole = all(self._is_whole(each) and each.count == 1 for each in (source, out))
        step = steps.Norm(source, RmsNorm(weight, float(epsilon), float(offset)), out, is_whole)
        if is_whole and isinstance(add := self._last, steps.Add) and add.sums.register == source.register:
            step.add = add
            self._take_over_last(step)
        self._append(step, out)
        if is_whole:
            self._producers[out.register] = step

    def gated_norm(self, values: Slice, gate: Slice, norm: GatedNorm) -> None:
        activation: GateActivation = "sigmoid" if norm.is_sigmoid else "silu"
        rms_norm = RmsNorm(norm.weight, float(norm.epsilon), 0.0)
        self._produce(steps.Gate(values, gate, values, activation, rms_norm, norm.norm_before_gate))

    def linears(self, source: Slice, linears: Sequence[tuple[Linear, Slice]]) -> None:
        weights, outs = [_weights(linear) for linear, _ in linears], [out for _, out in linears]
        self._append(steps.Linears(source, self._shuffled(source, _layouts(weights)), weights, outs), *outs)

    def clamp(self, values: Slice, limit: float) -> None:
        self._call(lambda frame: frame.rows(values).clamp_(-limit, limit), values)

    def scale(self, values: Slice, factor: float | torch.Tensor) -> None:
        self._call(lambda frame: frame.heads(values).mul_(factor), values)

    def multiply(self, left: Slice, right: Slice, out: Slice) -> None:
        self._produce(steps.Gate(left, right, out, "identity"))

    def rotate(self, values: Slice, pairing: Pairing, layer_type: str | None) -> None:
        self._append(steps.Rotate(values, pairing, rope_columns(self.rope, layer_type, values)), values)

    def grouped_attention(
        self, qkv: tuple[Slice, Slice, Slice], cache: CacheId, scale: float, sinks: torch.Tensor | None, out: Slice
    ) -> None:
        queries, keys, values = qkv
        sizes = queries.count, keys.count, keys.width
        shape = GroupedShape(
            *sizes, float(scale), self.caches[cache].window, sinks is not None, value_width=values.width
        )
        step = steps.AttendGrouped(shape, cache, *self._attention_inputs(queries, keys), values, sinks, out)
        self.shapes.add(shape)
        self._produce(step, queries, keys)

    def latent_attention(self, queries: Slice, latents: Slice, cache: CacheId, mla: LatentWeights, out: Slice) -> None:
        spec, up = self.caches[cache], mla.kv_b_proj.weight.unflatten(0, (queries.count, -1))
        shape = LatentShape(queries.count, spec.key_width, spec.value_width, mla.scaling)
        inputs = self._attention_inputs(queries.columns(queries.width - shape.rope, shape.rope), latents)
        self.shapes.add(shape)
        self._append(steps.AttendLatent(shape, cache, queries, *inputs, up, out), queries, latents, out)

    def causal_conv(self, parts: Sequence[Slice], conv: Conv, has_silu: bool, state: CacheId) -> None:
        weights = conv.weight.contiguous(), conv.bias

        def convolve(frame: Frame) -> None:
            causal_conv(self._gpu, [frame.heads(part) for part in parts], *weights, has_silu, frame.state(state))

        self._call(convolve, *parts)

    def delta_rule(
        self, qkv: tuple[Slice, Slice, Slice], dt: Slice, beta: Slice, decay: Decay, state: CacheId, out: Slice
    ) -> None:
        def update(frame: Frame) -> None:
            inputs = tuple(map(frame.heads, qkv)), frame.heads(dt), frame.heads(beta)
            recurrent.delta_rule(self._gpu, *inputs, *decay, frame.state(state), frame.heads(out))

        self._call(update, out)

    def selective_scan(
        self, xbc: tuple[Slice, Slice, Slice], dt: Slice, weights: ScanWeights, state: CacheId, out: Slice
    ) -> None:
        def scan(frame: Frame) -> None:
            inputs = tuple(map(frame.heads, xbc)), frame.heads(dt), *weights.decay, weights.D, weights.dt_limit
            recurrent.selective_scan(self._gpu, *inputs, frame.state(state), frame.heads(out))

        self._call(scan, out)

    def route(
        self, logits: Slice, config: RouterConfig, bias: torch.Tensor | None, expert_scales: torch.Tensor | None
    ) -> None:
        if self._topk is None:
            self._topk = self._add_register(config.top_k, torch.int32), self.add_register(config.top_k, True)
        step = steps.Route(logits, config, bias, expert_scales, self._topk, self._arrivals)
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

    def keep_output_rows(self, *still_needed: Slice) -> None:
        """Not worth a second set of registers here."""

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

    def _attention_inputs(self, queries: Slice, keys: Slice) -> tuple[AttentionInput, AttentionInput]:
        inputs = AttentionInput(queries), AttentionInput(keys)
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
