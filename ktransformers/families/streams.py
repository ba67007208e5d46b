"""Several residual streams in place of one, which lie side by side in `program.hidden`.

A block reads a blend of the streams, and its result goes back into each of them with a weight of its own. After the
last layer, the decoder collapses the streams into one.
"""

from dataclasses import dataclass
from typing import Protocol

import torch

from ktransformers.families.base import Values
from ktransformers.families.layers import LANES, LayerBuilder, Norm, epsilon_of
from ktransformers.families.metadata import Metadata
from ktransformers.kernels.cpu import native
from ktransformers.runtime.program import HyperConnection, Linear, Slice, Unsupported

CONNECTION_PARTS = ("fn", "base", "scale")
HYPER_CONNECTION_NAMES = {
    f"{block}_hc.{part}": f"hc_{block}_{part}.weight" for block in ("attn", "ffn") for part in CONNECTION_PARTS
}
_MOST_STREAMS, _MOST_ITERATIONS = 64, 1000  # the released models have 4 and 20


class HyperConnectionModule(Protocol):
    """DeepSeek's manifold-constrained hyper-connection."""

    input_norm: Norm
    fn: torch.Tensor
    base: torch.Tensor
    scale: torch.Tensor
    hc_mult: int
    hc_eps: float
    hc_sinkhorn_iters: int


class HyperHeadModule(Protocol):
    input_norm: Norm
    hc_fn: torch.Tensor
    hc_base: torch.Tensor
    hc_scale: torch.Tensor
    hc_mult: int
    eps: float


class GatedResidualModule(Protocol):
    """Qwen's. It has the block's norm too."""

    hc_norm: Norm
    input_mix_weight_down: Linear
    input_mix_weight_up: Linear
    block_inject_weight: Linear  # None in the mixer that ends the decoder
    hc_count: int


@dataclass(frozen=True)
class Residual:
    """The way around one block."""

    build: LayerBuilder
    input: Slice  # of the block
    weights: Slice  # of the block's result, for each stream
    mix: Slice | None = None  # of the streams with each other

    def add(self, update: Slice, *others: Slice) -> None:
        """Puts the sum of those into the streams."""
        self.build.add(*others, to=update)
        streams = self.build.program.hidden.heads(update.width)
        self.build.program.update_streams(streams, update, self.weights, self.mix)


def stored_count(metadata: Metadata, default: int | None = None) -> int:
    return metadata.count("hyper_connection.count", default, most=_MOST_STREAMS)


def hyper_connection_values(
    metadata: Metadata, count: int | None = None, iterations: int | None = None, epsilon: float | None = None
) -> Values:
    """The arguments are for files that lack those keys."""
    return {
        "hc_mult": stored_count(metadata, count),
        "hc_sinkhorn_iters": metadata.count("hyper_connection.sinkhorn_iterations", iterations, most=_MOST_ITERATIONS),
        "hc_eps": metadata.number("hyper_connection.epsilon", epsilon),
    }


def hyper_connection(build: LayerBuilder, module: HyperConnectionModule, norm: Norm) -> Residual:
    """`norm` is the block's, which follows the blend."""
    count, epsilons = module.hc_mult, (epsilon_of(module.input_norm), module.hc_eps)
    connection = HyperConnection(module.fn, module.base, module.scale, *epsilons, module.hc_sinkhorn_iters)
    streams, blended = _streams(build, count)
    mixes = build.lasting_register("mixes", count + count * count, is_exact=True)
    build.program.hyper_connection(streams, connection, mixes, blended)
    return Residual(build, build.norm(norm, blended), mixes.columns(0, count), mixes.columns(count, count * count))


def gated_residual(build: LayerBuilder, module: GatedResidualModule) -> Residual:
    weights = build.lasting_register("stream_weights", module.hc_count)
    blended = _gated_blend(build, module, (module.block_inject_weight, weights))
    build.program.sigmoid(weights, 1 / module.hc_count, 2)
    return Residual(build, blended, weights)


def collapse_by_weights(build: LayerBuilder, module: HyperHeadModule) -> Slice:
    """DeepSeek-V4's end, which is the first part of a hyper-connection."""
    epsilons = epsilon_of(module.input_norm), module.eps
    connection = HyperConnection(module.hc_fn, module.hc_base, module.hc_scale, *epsilons, sinkhorn_iterations=0)
    streams, blended = _streams(build, module.hc_mult)
    build.program.hyper_connection(streams, connection, None, blended)
    return blended


def collapse_by_mean(build: LayerBuilder, count: int) -> Slice:
    streams, blended = _streams(build, count)
    build.program.mean_of_streams(streams, blended)
    return blended


def collapse_by_gates(build: LayerBuilder, module: GatedResidualModule) -> Slice:
    """Qwen's end, which takes the place of a final norm too."""
    return _gated_blend(build, module)


def _gated_blend(build: LayerBuilder, module: GatedResidualModule, *others: tuple[Linear, Slice]) -> Slice:
    """The mean of the normed and gated streams. Other linears may take the normed streams too."""
    program = build.program
    streams, blended = _streams(build, module.hc_count)
    normed = build.register("normed_streams", program.hidden.width)
    build.norm(module.hc_norm, streams, normed.heads(streams.width))
    low_rank = build.register("low_rank", module.input_mix_weight_down.weight.shape[0])
    program.linears(normed, [(module.input_mix_weight_down, low_rank), *others])
    program.silu(low_rank, 1 / module.hc_count)
    program.gate(normed, *build.linears(low_rank, stream_gates=module.input_mix_weight_up))
    program.mean_of_streams(normed.heads(streams.width), blended)
    return blended


def _streams(build: LayerBuilder, count: int) -> tuple[Slice, Slice]:
    """The streams as heads, and a register for a blend of them."""
    width = build.program.hidden.width // count
    if count > native.MAX_RESIDUAL_STREAMS:
        raise Unsupported(f"there are more than {native.MAX_RESIDUAL_STREAMS} residual streams")
    if width % LANES:
        raise Unsupported(f"the hidden size is no multiple of {LANES}")
    return build.program.hidden.heads(width), build.register("blended", width)
