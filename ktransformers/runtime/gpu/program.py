"""A span of native layers on a GPU, as a list of closures over Triton kernels. That is cheap enough for prefill."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass

import torch

from ktransformers.kernels.gpu import steps
from ktransformers.kernels.gpu.attention import GroupedShape, LatentShape, Shape
from ktransformers.kernels.gpu.experts import route
from ktransformers.kernels.gpu.handoff import Handoff
from ktransformers.kernels.gpu.matrix import GpuMatrix, Inputs
from ktransformers.runtime.experts.backend import Gating, RouterConfig
from ktransformers.runtime.experts.hybrid import HybridExperts
from ktransformers.runtime.gpu.frame import Frame
from ktransformers.runtime.gpu_resources import GpuResources
from ktransformers.runtime.kv_cache.spec import CacheId, CacheSpec
from ktransformers.runtime.program import Experts, LatentWeights, Linear, Pairing, Program, Slice, rope_columns

_SILU = astuple(Gating())


@dataclass(frozen=True)
class Step:
    run: Callable[[Frame], object]
    involves_cpu: bool = False
    attends: bool = False


class GpuProgram(Program):
    """Registers are bf16, but for the exact ones."""

    def __init__(self, resources: GpuResources, hidden_size: int, specs: Mapping[int, CacheSpec]) -> None:
        self.specs = specs
        self.caches = {(layer, n): each for layer, spec in specs.items() for n, each in enumerate(spec.paged)}
        self.steps: list[Step] = []
        self.registers: list[tuple[int, torch.dtype]] = []
        self.shapes: set[Shape] = set()  # of its attention steps
        self.rope: dict[str | None, range] = {}
        self.hybrids: list[HybridExperts] = []
        self.handoff: Handoff | None = None
        self.hidden = self.add_register(hidden_size, is_exact=True)
        self._gpu, self._deferred = resources.gpu, resources.setup.deferred_experts
        self._topk: tuple[Slice, Slice] | None = None  # the registers of ids and weights
        self._last_on_cpu: HybridExperts | None = None

    @property
    def rope_columns(self) -> int:
        return sum(map(len, self.rope.values()))

    def add_register(self, width: int, is_exact: bool = False) -> Slice:
        return self._add_register(width, torch.float32 if is_exact else torch.bfloat16)

    def norm(self, source: Slice, weight: torch.Tensor, epsilon: float, offset: float, out: Slice) -> None:
        self._add(lambda frame: steps.norm(self._gpu, frame.heads(source), weight, epsilon, offset, frame.heads(out)))

    def linears(self, source: Slice, linears: Sequence[tuple[Linear, Slice]]) -> None:
        parts = [(_weights(linear), _bias(linear), out) for linear, out in linears]

        def run(frame: Frame) -> None:
            x, inputs = frame.rows(source), None
            for weights, bias, out in parts:
                inputs = _multiply(x, inputs, weights, bias, frame.rows(out))

        self._add(run)

    def clamp(self, values: Slice, limit: float) -> None:
        self._add(lambda frame: frame.rows(values).clamp_(-limit, limit))

    def scale(self, values: Slice, factor: float) -> None:
        self._add(lambda frame: frame.heads(values).mul_(factor))

    def rotate(self, values: Slice, pairing: Pairing, layer_type: str | None) -> None:
        columns = rope_columns(self.rope, layer_type, values)

        def run(frame: Frame) -> None:
            cos, sin = (table[:, columns.start : columns.stop] for table in (frame.cos, frame.sin))
            steps.rotate(self._gpu, frame.heads(values), cos, sin, pairing)

        self._add(run)

    def grouped_attention(
        self, qkv: tuple[Slice, Slice, Slice], cache: CacheId, scale: float, sinks: torch.Tensor | None, out: Slice
    ) -> None:
        queries, keys, values = qkv
        sizes = queries.count, keys.count, keys.width
        shape = GroupedShape(
            *sizes, float(scale), self.caches[cache].window, sinks is not None, value_width=values.width
        )

        def run(frame: Frame) -> None:
            inputs = frame.heads(queries), frame.heads(keys), frame.heads(values)
            frame.attend_grouped(shape, cache, *inputs, None if sinks is None else sinks.float(), frame.heads(out))

        self.shapes.add(shape)
        self.steps.append(Step(run, attends=True))

    def latent_attention(self, queries: Slice, latents: Slice, cache: CacheId, mla: LatentWeights, out: Slice) -> None:
        spec, up = self.caches[cache], mla.kv_b_proj.weight.unflatten(0, (queries.count, -1))
        shape = LatentShape(queries.count, spec.key_width, spec.value_width, mla.scaling)

        def run(frame: Frame) -> None:
            frame.attend_latent(shape, cache, frame.heads(queries), frame.heads(latents), up, frame.heads(out))

        self.shapes.add(shape)
        self.steps.append(Step(run, attends=True))

    def route(self, logits: Slice, config: RouterConfig, bias: torch.Tensor | None) -> None:
        if self._topk is None:
            self._topk = self._add_register(config.top_k, torch.int32), self.add_register(config.top_k, True)
        (ids, weights), settings = self._topk, asdict(config)
        self._add(
            lambda frame: route(self._gpu, frame.rows(logits), bias, frame.rows(ids), frame.rows(weights), **settings)
        )

    def submit_experts(self, source: Slice, experts: Experts) -> None:
        backend = experts.backend
        assert self._topk is not None
        assert isinstance(backend, HybridExperts)  # other backends work for a GPU as its CPU side
        ids, weights = self._topk
        self.hybrids.append(backend)
        if handoff := backend.handoff(ids.width):
            self.handoff, self._last_on_cpu = handoff, backend

        def submit(frame: Frame) -> None:
            defers = frame.is_decoding and backend is not self._last_on_cpu  # a later layer must take the rest
            inputs = frame.rows(source), frame.rows(ids), frame.rows(weights)
            frame.pending = backend.submit(*inputs, self._deferred * defers, may_stream=not frame.is_decoding)

        self.steps.append(Step(submit, involves_cpu=bool(handoff)))

    def wait_experts(self, out: Slice) -> None:
        backend = self.hybrids[-1]

        def wait(frame: Frame) -> None:
            assert frame.pending is not None
            backend.wait(frame.pending, frame.rows(out))
            frame.pending = None

        self.steps.append(Step(wait, involves_cpu=backend is self._last_on_cpu))

    def fused_mlp(self, source: Slice, gate: Linear, up: Linear, down: Linear, out: Slice) -> bool:
        """Activates while it shuffles the inputs of down."""
        matrices = _weights(gate), _weights(up), _weights(down)
        if not isinstance(last := matrices[-1], GpuMatrix):
            return False

        def run(frame: Frame) -> None:
            x = frame.rows(source)
            gated, factors = (x.new_empty((len(x), last.columns)) for _ in range(2))
            _multiply(x, _multiply(x, None, matrices[0], _bias(gate), gated), matrices[1], _bias(up), factors)
            last.apply(last.multiplier.shuffle(gated, factors, _SILU), _bias(down), frame.rows(out))

        self._add(run)
        return True

    def activate(self, gate: Slice, up: Slice) -> None:
        self._add(lambda frame: steps.apply_gating(self._gpu, frame.rows(gate), frame.rows(up), _SILU))

    def gate(self, values: Slice, logits: Slice) -> None:
        self._add(lambda frame: frame.heads(values).mul_(frame.heads(logits).sigmoid()))

    def add(self, values: Slice, factor: float) -> None:
        self._add(lambda frame: frame.rows(self.hidden).add_(frame.rows(values), alpha=factor))

    def keep_output_rows(self, still_needed: Slice) -> None:
        """Not worth a second set of registers here."""

    def _add(self, run: Callable[[Frame], object]) -> None:
        self.steps.append(Step(run))

    def _add_register(self, width: int, dtype: torch.dtype) -> Slice:
        self.registers.append((width, dtype))
        return Slice(len(self.registers) - 1, width)


def _bias(linear: Linear) -> torch.Tensor | None:
    return getattr(linear, "bias", None)


def _weights(linear: Linear) -> GpuMatrix | torch.Tensor:
    return getattr(linear.weight, "matrix", linear.weight)


def _multiply(
    x: torch.Tensor,
    inputs: Inputs | None,
    weights: GpuMatrix | torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> Inputs | None:
    """`inputs` is x as the last product has shuffled it, which the next may be able to use."""
    if isinstance(weights, GpuMatrix):
        if inputs is None or inputs.orders is not weights.multiplier.orders:
            inputs = weights.multiplier.shuffle(x)
        weights.apply(inputs, bias, out)
    elif bias is None:
        torch.mm(x.to(out.dtype), weights.to(out.dtype).T, out=out)
    else:
        torch.addmm(bias.to(out.dtype), x.to(out.dtype), weights.to(out.dtype).T, out=out)
    return inputs
