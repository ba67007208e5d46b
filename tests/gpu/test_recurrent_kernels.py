"""The kernels of recurrent layers, against the stock modules' functions."""

from itertools import accumulate

import pytest
import torch
from torch.nn.functional import conv1d, silu, softplus
from transformers.models.kimi_linear import modeling_kimi_linear as kimi
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen
from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

from ktransformers.kernels.gpu.causal_conv import causal_conv
from ktransformers.kernels.gpu.gate import apply_gate
from ktransformers.kernels.gpu.matrix import Multiplier
from ktransformers.kernels.gpu.norm import RmsNorm
from ktransformers.kernels.gpu.recurrent import delta_rule, selective_scan
from ktransformers.kernels.gpu.states import SequenceSlots, StateTable
from tests.gpu.test_steps import assert_shuffled, part_of_wider

SLOTS = 9
# The sequences of a step, and the spare rows of its graph.
BATCHES = {
    "prefill": ([SequenceSlots(6, 4, {2: 7, 5: 0}), SequenceSlots(1, 1), SequenceSlots(2, 3, {0: 8, 1: 5})], 0),
    "decode": ([SequenceSlots(1, 2, {0: 6}), SequenceSlots(1, 0)], 2),
    "drafts": ([SequenceSlots(5, 2, {1: 6, 2: 3, 3: 7, 4: 1}), SequenceSlots(2, 0, {1: 8})], 1),
    "long": ([SequenceSlots(3, 0), SequenceSlots(131, 5, {64: 1})], 0),
}


class Step:
    """A batch on random states. A stock function, `(rows, state) -> (result, state)`, says what to expect."""

    def __init__(self, gpu, batch, *shape, dtype=torch.float32):
        self.gpu, (self.sequences, self.spare) = gpu, BATCHES[batch]
        self.tokens = sum(each.tokens for each in self.sequences) + self.spare
        self.before = torch.randn(SLOTS, *shape).to(dtype)
        self.states = self.before.to(gpu.device)
        # A graph has room for as many sequences as tokens.
        table = StateTable(gpu, 2, self.tokens if self.spare else len(self.sequences), self.tokens)
        table.fill([torch.zeros_like(self.states), self.states], self.sequences)
        self.state = table[1]

    def random(self, heads, width):
        """The spare rows must not be read."""
        values = torch.randn(self.tokens, heads, width)
        values[self.tokens - self.spare :] = torch.nan
        return values

    def on_gpu(self, *tensors):
        return tuple((part_of_wider(x, self.gpu)[0] if x.ndim == 3 else x.to(self.gpu.device)) for x in tensors)

    def check(self, out, stock):
        results, expected = [], self.before.clone()
        for each, stop in zip(self.sequences, accumulate(each.tokens for each in self.sequences), strict=True):
            start, state = stop - each.tokens, self.before[each.slot][None]
            for token, slot in each.past_slots.items():
                expected[slot] = (stock(slice(start, start + token), state.clone())[1] if token else state)[0]
            result, (expected[each.slot],) = stock(slice(start, stop), state.clone())
            results.append(result[0])
        results += [results[-1][-1:]] * self.spare
        torch.testing.assert_close(out.cpu(), torch.cat(results).view(out.shape))
        torch.testing.assert_close(self.states.cpu(), expected)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(
    ("parts", "size", "has_bias", "has_silu"),
    [([(2, 24), (2, 24), (3, 48)], 4, False, True), ([(1, 40)], 3, True, False), ([(1, 8), (2, 5)], 2, True, True)],
    ids=["qwen3_next", "lfm2", "short"],
)
def test_causal_conv(gpu, batch, parts, size, has_bias, has_silu):
    channels = sum(heads * width for heads, width in parts)
    step = Step(gpu, batch, channels, size)
    inputs, weight, bias = [step.random(*part) for part in parts], torch.randn(channels, size), torch.randn(channels)
    views, wholes = zip(*(part_of_wider(each, gpu) for each in inputs), strict=True)
    causal_conv(gpu, views, weight.to(gpu.device), bias.to(gpu.device) if has_bias else None, has_silu, step.state)

    def stock(rows, state):
        x = torch.cat([each[rows].flatten(1) for each in inputs], 1).T[None]
        return qwen.causal_conv1d_update(x, state, weight, bias * has_bias, "silu" if has_silu else None).mT, state

    step.check(torch.cat([view.flatten(1) for view in views], 1), stock)
    assert all((whole[..., :8] == 7).all() and (whole[..., -8:] == 7).all() for whole in wholes)


@pytest.mark.parametrize("batch", ["prefill", "decode", pytest.param("long", marks=pytest.mark.full)])
def test_dilated_conv(gpu, batch):
    step = Step(gpu, batch, 40, 9)
    x, weight = step.random(1, 40), torch.randn(40, 1, 4)
    [values] = step.on_gpu(x)
    causal_conv(gpu, [values], weight.to(gpu.device), None, True, step.state, dilation=3)

    def stock(rows, state):
        inputs = torch.cat([state, x[rows, 0].T[None]], 2)
        return silu(conv1d(inputs, weight, dilation=3, groups=40)).mT, inputs[..., -9:]

    step.check(values, stock)


def test_causal_conv_in_bf16(gpu):
    step = Step(gpu, "long", 64, 4, dtype=torch.bfloat16)
    x, weight = step.random(1, 64).bfloat16(), torch.randn(64, 4).bfloat16()
    values = x.to(gpu.device)
    causal_conv(gpu, [values], weight.to(gpu.device), None, True, step.state)

    def stock(rows, state):
        return qwen.causal_conv1d_update(x[rows, 0].T[None], state, weight.float(), None, "silu").mT, state

    step.check(values, stock)


@pytest.mark.parametrize("batch", ["prefill", "decode", pytest.param("drafts", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("key_heads", "heads", "key_width", "width", "is_kda", "lower_bound"),
    [
        pytest.param(2, 4, 24, 40, False, None, id="gated"),
        pytest.param(2, 2, 24, 24, True, None, id="kda"),
        pytest.param(1, 1, 24, 24, True, -5, id="bounded"),
        pytest.param(1, 2, 128, 128, False, None, id="qwen3_5", marks=pytest.mark.full),
        pytest.param(2, 2, 128, 128, True, None, id="kimi_linear", marks=pytest.mark.full),
    ],
)
def test_delta_rule(gpu, batch, key_heads, heads, key_width, width, is_kda, lower_bound):
    """The values, dt and beta are grouped by the keys' heads, as Qwen3-Next projects them."""
    step, group, decays = Step(gpu, batch, heads, key_width, width), heads // key_heads, key_width if is_kda else 1
    q, k, v = (step.random(key_heads, each) for each in (key_width, key_width, group * width))
    k[0] *= 1e-4  # where the epsilon matters
    dt, beta = 5 * step.random(key_heads, group * decays), step.random(key_heads, group)
    A_log, dt_bias = torch.randn(heads), torch.randn(heads * decays)
    [out] = step.on_gpu(step.random(heads, width))
    delta_rule(gpu, step.on_gpu(q, k, v), *step.on_gpu(dt, beta, A_log, dt_bias), step.state, out, lower_bound)

    rates, steps = A_log.exp()[:, None], (dt.flatten(1) + dt_bias).unflatten(1, (heads, decays))
    g = lower_bound * (rates * steps).sigmoid() if lower_bound else -rates * softplus(steps)
    inputs = *(x.repeat_interleave(group, 1) for x in (q, k)), v.view(-1, heads, width), g if is_kda else g[..., 0]
    inputs += (beta.flatten(1).sigmoid(),)
    function = kimi.recurrent_kimi_delta_attention if is_kda else qwen.torch_recurrent_gated_delta_rule
    settings = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    step.check(out, lambda rows, state: function(*(x[None, rows] for x in inputs), initial_state=state, **settings))


@pytest.mark.parametrize("batch", ["prefill", "decode", pytest.param("drafts", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("groups", "heads", "width", "size", "limit"),
    [
        pytest.param(2, 4, 40, 24, (0.3, 1.5), id="clamped"),
        pytest.param(1, 2, 64, 128, (0.0, torch.inf), id="nemotron_h", marks=pytest.mark.full),
    ],
)
def test_selective_scan(gpu, batch, groups, heads, width, size, limit):
    step = Step(gpu, batch, heads, width, size)
    x, dt, (A_log, dt_bias, D) = step.random(heads, width), step.random(1, heads), torch.randn(3, heads)
    B, C = (step.random(groups, size) / size**0.5 for _ in range(2))
    [out] = step.on_gpu(step.random(heads, width))
    selective_scan(gpu, step.on_gpu(x, B, C), *step.on_gpu(dt, A_log, dt_bias, D), limit, step.state, out)

    def stock(rows, state):
        inputs = x[None, rows], dt[None, rows, 0], -A_log.exp(), B[None, rows], C[None, rows]
        settings = {"dt_softplus": True, "dt_limit": limit, "return_final_states": True}
        return nemotron.mamba2_chunk_scan(*inputs, 4, D=D, dt_bias=dt_bias, initial_states=state, **settings)

    step.check(out, stock)


def test_softplus_keeps_the_digits_of_a_small_step(gpu):
    """With x and B of 1, an empty state becomes the step itself."""
    dt = torch.tensor([[[-30, -17, -12, -8, -4.1, -3.9, 0, 19, 21, 100]]])
    states, table = torch.zeros(1, 10, 1, 4, device=gpu.device), StateTable(gpu, 1, 1, 1)
    table.fill([states], [SequenceSlots(1, 0)])
    x, shared, zeros = states.new_ones((1, 10, 1)), states.new_ones((1, 1, 4)), states.new_zeros(10)
    selective_scan(gpu, (x, shared, shared), dt.to(gpu.device), *[zeros] * 3, (0, torch.inf), table[0], x.clone())
    torch.testing.assert_close(states.cpu()[..., 0, 0], softplus(dt[0]), rtol=2e-5, atol=0)


def test_one_graph_serves_states_at_any_address(gpu):
    x, weight = torch.ones(1, 1, 8, device=gpu.device), torch.ones(8, 2, device=gpu.device)
    first, second = (torch.full((2, 8, 2), value, device=gpu.device) for value in (3.0, 5.0))
    table = StateTable(gpu, 1, 1, 1)
    table.fill([first], [SequenceSlots(1, 0)])
    causal_conv(gpu, [x], weight, None, False, table[0])
    replay = gpu.capture(lambda: causal_conv(gpu, [x], weight, None, False, table[0]))
    table.fill([second], [SequenceSlots(1, 1)])
    replay()
    assert [each[:, 0].tolist() for each in (first, second)] == [[[3, 1], [3, 3]], [[5, 5], [5, 4]]]
    assert (x == 9).all()


@pytest.mark.simulated
def test_the_simulation_sees_a_state_that_has_been_freed(gpu):
    x, weight, states = (torch.ones(*shape, device=gpu.device) for shape in ((1, 1, 8), (8, 2), (1, 8, 2)))
    table = StateTable(gpu, 1, 1, 1)
    table.fill([states], [SequenceSlots(1, 0)])
    del states
    with pytest.raises(Exception, match="out-of-bounds"):
        causal_conv(gpu, [x], weight, None, False, table[0])


def test_what_would_be_a_stray_address_is_refused(gpu):
    states, table = torch.zeros(2, 4, 8, device=gpu.device), StateTable(gpu, 1, 1, 1)
    for sequence in (SequenceSlots(1, 2), SequenceSlots(1, 0, {0: -1})):
        with pytest.raises(ValueError, match="with 2 slots"):
            table.fill([states], [sequence])
    for view in (states[..., :4], states.flatten()[1:33].view(1, 4, 8)):
        with pytest.raises(ValueError, match="contiguous"):
            table.fill([view], [SequenceSlots(1, 0)])


@pytest.mark.parametrize(
    ("stock", "activation", "norm_before_gate"),
    [
        (qwen.Qwen3_5MoeRMSNormGated(40, 0.02), "silu", True),
        (kimi.KimiLinearRMSNormGated(40, 0.02), "sigmoid", True),
        (Zamba2RMSNormGated(160, 40, 0.02), "silu", False),  # which Nemotron-H has too
    ],
    ids=["qwen3_5", "kimi_linear", "nemotron_h"],
)
@torch.no_grad()
def test_gated_norm(gpu, stock, activation, norm_before_gate):
    x, gate, norm = (
        torch.randn(3, 4, 40),
        torch.randn(3, 2, 80),
        RmsNorm(stock.weight.normal_().to(gpu.device), 0.02, 0),
    )
    view, whole = part_of_wider(x, gpu)
    apply_gate(gpu, view, part_of_wider(gate, gpu)[0], view, activation, norm, norm_before_gate)
    expected = stock(x.view(-1, len(stock.weight)), gate.view(-1, len(stock.weight)))
    torch.testing.assert_close(view.cpu(), expected.view_as(x))
    assert (whole[..., :8] == 7).all() and (whole[..., -8:] == 7).all()


@pytest.mark.parametrize("shape", [(4, 24), (4, 1), (1, 1)])
@pytest.mark.parametrize("activation", ["identity", "sigmoid"])
def test_a_gate_for_each_value_or_head_or_token(gpu, shape, activation):
    x, gate = torch.randn(3, 4, 24), torch.randn(3, *shape)
    out = torch.empty(3, 4, 24, device=gpu.device)
    apply_gate(gpu, part_of_wider(x, gpu)[0], part_of_wider(gate, gpu)[0], out, activation)
    torch.testing.assert_close(out.cpu(), x * (gate.sigmoid() if activation == "sigmoid" else gate))


@pytest.mark.parametrize(("kind", "heads", "width"), [("Q4_K", 4, 128), ("Q4_0", 4, 24), ("INT4_G64", 2, 192)])
def test_the_gate_writes_what_the_shuffle_would(gpu, kind, heads, width):
    layout = Multiplier(gpu, kind, 1, 16, heads * width).layout
    (x, gate), shuffled = torch.randn(2, 3, heads, width).bfloat16().to(gpu.device), layout.empty(3)
    apply_gate(gpu, x, gate, x, "silu", RmsNorm(torch.randn(width).to(gpu.device), 1e-6, 0.0), True, shuffled)
    assert_shuffled(layout, shuffled, x.flatten(1))
