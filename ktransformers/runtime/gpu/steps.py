"""The steps of a GPU program that can take over their neighbours' work. program.py fuses them as it adds them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import torch

from ktransformers.kernels.gpu import rope
from ktransformers.kernels.gpu.attention import GroupedShape, LatentShape
from ktransformers.kernels.gpu.gate import GateActivation, apply_gate
from ktransformers.kernels.gpu.inputs import Activations, InputLayout
from ktransformers.kernels.gpu.matrix import GpuMatrix, Projection, multiply, multiply_gated
from ktransformers.kernels.gpu.norm import Residual, RmsNorm, add_norm
from ktransformers.kernels.gpu.routing import FUSED_TOKENS, ExpertsByToken, RouterProduct, route
from ktransformers.runtime.experts.backend import RouterConfig
from ktransformers.runtime.experts.hybrid import HybridExperts
from ktransformers.runtime.gpu.frame import Frame
from ktransformers.runtime.kv_cache.spec import CacheId
from ktransformers.runtime.program import Pairing, Slice


class Step(ABC):
    involves_cpu = False
    attends = False

    @abstractmethod
    def run(self, frame: Frame) -> None: ...


class Producer(Step):
    """It fills a whole register, and can write a shuffled copy for the matrices that read it next."""

    out: Slice
    layout: InputLayout | None = None  # of that copy


@dataclass
class Call(Step):
    """A step that is never fused."""

    work: Callable[[Frame], object]
    involves_cpu: bool = False

    def run(self, frame: Frame) -> None:
        self.work(frame)


@dataclass
class WaitExperts(Step):
    backend: HybridExperts
    out: Slice
    involves_cpu: bool = False

    def run(self, frame: Frame) -> None:
        self.backend.wait(frame.take_pending(), frame.rows(self.out))


@dataclass
class Add(Step):
    """The routed experts are summed on the way, without a register."""

    sums: Slice
    factor: float
    updates: list[Slice] = field(default_factory=list)
    experts: HybridExperts | None = None

    def residual(self, frame: Frame) -> Residual:
        experts = self.experts.results(frame.take_pending()) if self.experts else None
        return Residual([frame.rows(update) for update in self.updates], experts, self.factor)

    def run(self, frame: Frame) -> None:
        add_norm(frame.gpu, frame.rows(self.sums), self.residual(frame))


@dataclass
class Norm(Producer):
    source: Slice
    norm: RmsNorm
    out: Slice
    is_whole: bool  # both are whole registers
    add: Add | None = None  # to the source, first

    def run(self, frame: Frame) -> None:
        if not self.is_whole:
            return rope.transform(frame.gpu, rope.Heads(frame.heads(self.source), self.norm), frame.heads(self.out))
        residual, shuffled = self.add.residual(frame) if self.add else Residual(), frame.shuffled(self.out, self.layout)
        add_norm(frame.gpu, frame.rows(self.source), residual, self.norm, frame.rows(self.out), shuffled)


@dataclass
class Gate(Producer):
    values: Slice
    gate: Slice
    out: Slice
    activation: GateActivation
    norm: RmsNorm | None = None
    norm_before_gate: bool = True

    def run(self, frame: Frame) -> None:
        values, gate, out = map(frame.heads, (self.values, self.gate, self.out))
        shuffled = frame.shuffled(self.out, self.layout)
        apply_gate(frame.gpu, values, gate, out, self.activation, self.norm, self.norm_before_gate, shuffled)


@dataclass
class Rotate(Step):
    values: Slice
    pairing: Pairing
    columns: range  # of the frame's RoPE tables
    is_inverse: bool

    def within(self, frame: Frame, heads: Slice) -> rope.Rope:
        first = self.values.first - heads.first
        return rope.Rope(*frame.rope_tables(self.columns), self.pairing, first, self.is_inverse)

    def run(self, frame: Frame) -> None:
        values = frame.heads(self.values)
        rope.transform(frame.gpu, rope.Heads(values, rope=self.within(frame, self.values)), values)


@dataclass
class AttentionInput:
    """Queries or keys, with the steps on them that attention has taken over."""

    heads: Slice
    norm: RmsNorm | None = None
    rotate: Rotate | None = None

    def absorb(self, step: Step) -> bool:
        """Takes over the step that comes before those it has, if it can. The kernel norms first, and then rotates."""
        if self.norm:
            return False
        if isinstance(step, Rotate) and not self.rotate and self._covers(step.values):
            self.rotate = step
        elif isinstance(step, Norm) and not step.add and self._starts_with(step.source) and self._starts_with(step.out):
            self.norm = step.norm
        else:
            return False
        return True

    def on(self, frame: Frame) -> rope.Heads:
        rotation = self.rotate.within(frame, self.heads) if self.rotate else None
        return rope.Heads(frame.heads(self.heads), self.norm, rotation)

    def _starts_with(self, part: Slice) -> bool:
        return self._covers(part) and part.first == self.heads.first

    def _covers(self, part: Slice) -> bool:
        heads = self.heads
        is_alike = (part.register, part.count, part.stride) == (heads.register, heads.count, heads.stride)
        return is_alike and heads.first <= part.first and part.first + part.width <= heads.first + heads.width


@dataclass
class AttendGrouped(Producer):
    shape: GroupedShape
    cache: CacheId
    queries: AttentionInput
    keys: AttentionInput
    values: Slice
    sinks: torch.Tensor | None
    out: Slice
    attends = True

    def run(self, frame: Frame) -> None:
        inputs = self.queries.on(frame), self.keys.on(frame), frame.heads(self.values)
        frame.attend_grouped(self.shape, self.cache, *inputs, self.sinks, self.out, self.layout)


@dataclass
class AttendLatent(Step):
    shape: LatentShape
    cache: CacheId
    queries: Slice
    rope_queries: AttentionInput  # their last columns
    latents: AttentionInput
    up: torch.Tensor
    out: Slice
    attends = True

    def run(self, frame: Frame) -> None:
        inputs = frame.heads(self.queries), self.rope_queries.on(frame), self.latents.on(frame)
        frame.attend_latent(self.shape, self.cache, *inputs, self.up, frame.heads(self.out))


class Weights(NamedTuple):
    """A linear layer's: packed, or dense."""

    matrix: GpuMatrix | torch.Tensor
    bias: torch.Tensor | None

    @property
    def packed(self) -> Projection | None:
        return Projection(self.matrix, self.bias) if isinstance(self.matrix, GpuMatrix) else None


@dataclass
class Linears(Step):
    source: Slice
    layout: InputLayout | None  # in which the source's producer has written it too
    weights: Sequence[Weights]
    outs: Sequence[Slice]

    def run(self, frame: Frame) -> None:
        _project(frame.activations(self.source, self.layout), self.weights, [frame.rows(out) for out in self.outs])


@dataclass
class GroupedLinear(Step):
    """Each group has a matrix of its own, as an expert does."""

    groups: Slice
    matrix: GpuMatrix | torch.Tensor
    out: Slice

    def run(self, frame: Frame) -> None:
        x, out = frame.heads(self.groups), frame.rows(self.out).unflatten(1, (self.groups.count, -1))
        if isinstance(self.matrix, GpuMatrix):
            inputs = self.matrix.layout.shuffle(x.flatten(0, 1).contiguous())
            self.matrix.apply(inputs, None, out.flatten(0, 1), frame.segments(self.groups.count))
        else:
            torch.bmm(x.transpose(0, 1), self.matrix.unflatten(0, out.shape[1:]).mT, out=out.transpose(0, 1))


@dataclass
class Mlp(Step):
    source: Slice
    layout: InputLayout | None
    gate_up: Sequence[Weights]  # or up alone
    gating: tuple[float, ...]
    down: Projection
    out: Slice

    def run(self, frame: Frame) -> None:
        x, down = frame.activations(self.source, self.layout), self.down.matrix
        *gate, up = (each.packed for each in self.gate_up)
        if up and all(gate):
            activated = multiply_gated(x, gate[0] if gate else None, up, self.gating, down.layout)
        else:
            products = [x.rows.new_empty((frame.tokens, down.columns)) for _ in self.gate_up]
            _project(x, self.gate_up, products)
            activated = down.layout.shuffle(products[0], products[-1], self.gating)
        down.apply(activated, self.down.bias, frame.rows(self.out))


@dataclass
class Route(Step):
    logits: Slice
    config: RouterConfig
    bias: torch.Tensor | None
    expert_scales: torch.Tensor | None
    experts_by_token: torch.Tensor | None
    topk: tuple[Slice, Slice]  # the registers of ids and weights
    arrivals: torch.Tensor
    router: Linears | None = None  # with one dense matrix, which makes the logits

    def run(self, frame: Frame) -> None:
        product = None
        if self.router and frame.tokens <= FUSED_TOKENS:
            [(weights, bias)] = self.router.weights
            assert isinstance(weights, torch.Tensor)
            product = RouterProduct(frame.rows(self.router.source), weights.contiguous(), bias, self.arrivals)
        elif self.router:
            self.router.run(frame)
        logits, ids, topk_weights = map(frame.rows, (self.logits, *self.topk))
        by_token = None if self.experts_by_token is None else ExpertsByToken(self.experts_by_token, frame.token_ids)
        options = product, self.expert_scales, by_token
        route(frame.gpu, logits, self.bias, ids, topk_weights, *options, **asdict(self.config))


def _project(x: Activations, weights: Sequence[Weights], outs: Sequence[torch.Tensor]) -> None:
    pairs = list(zip(weights, outs, strict=True))
    multiply(x, [each.packed for each in weights if each.packed], [out for each, out in pairs if each.packed])
    for (matrix, bias), out in pairs:
        if isinstance(matrix, GpuMatrix):
            continue
        if bias is None:
            torch.mm(x.rows.to(out.dtype), matrix.to(out.dtype).T, out=out)
        else:
            torch.addmm(bias.to(out.dtype), x.rows.to(out.dtype), matrix.to(out.dtype).T, out=out)
