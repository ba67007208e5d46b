"""Tiny checkpoints of any family in any format, each beside a stock model with the same values.

Their routing has no near-ties: a token's embedding selects its experts, in columns that no layer writes to. So rounding
moves the logits only a little, and every position can be held to a bound, where other tests have to take the median.
"""

import copy
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from ktransformers import load_config, optimize_and_load_gguf
from ktransformers.families.routing import active_experts
from tests.support import blocks, families, tiny
from tests.support.quantizers import BlockFp8, CompressedTensors, Gptq, quantized

_ROUTING_COLUMNS = 16
_WRITES_HIDDEN = re.compile(r"\.(o_proj|o_b_proj|out_proj|down_proj|fc2_latent_proj|w2)")
_NO_LINEAR = re.compile(r"embd|gate_inp|[._]conv|_norm|_fn\.|_ape\.|tid2eid")  # of a GGUF's tensors
_BUDGETS = ("index_topk", "index_topk_blocks", "indexer_budget")
_SLIDING_FIRST = ["sliding_attention", "full_attention", "sliding_attention"]

# Beyond families.CASES: windows that end on either side of a KV block, and beyond the smallest cache buffer.
VARIANTS = {name: (name, {}) for name in families.CASES} | {
    "deepseek_v2-lite": ("deepseek_v2-lite", {"num_hidden_layers": 3}),
    "gpt_oss-64": ("gpt_oss", {"sliding_window": 64, "layer_types": _SLIDING_FIRST}),
    "mixtral-65": ("mixtral", {"sliding_window": 65}),
    "mistral-257": ("mistral", {"sliding_window": 257}),
}
SPARSE = ("deepseek_v32", "deepseek_v4", "glm5_next_text", "glm_moe_dsa", "minimax_m3_vl_text", "qwen4_exp_text")

WRITERS = {
    "fp8": BlockFp8((32, 32)),
    "w4a16": CompressedTensors(num_bits=4, group_size=32),
    "act-order": Gptq(act_order=True),
}
GGUF_TYPES = ["F32", "F16", "Q8_0", "Q4_0", "Q4_K", "Q6_K", "IQ3_XXS", "IQ4_XS", "MXFP4"]
FORMATS = ["fp32", "bf16", *WRITERS, *GGUF_TYPES]
_FLOAT_FORMATS = ["fp32", "F32", "bf16", "F16", "fp8"]
INTEGER_FORMATS = [kind for kind in FORMATS if kind not in _FLOAT_FORMATS]

# Of the logits at each position, relative to their norm.
EXACT = 2e-5  # only the order of sums differs
_HALF_CACHE = 5e-3
# With integer weights, in units of the specimen's own `int8_error`. Over all variants and formats, the worst of 240,000
# positions is off by 4.5, and the median of 32 neighbours by up to 2, which `assert_within` holds to a quarter of this.
_INT8_ERRORS = 8
_INT8_AT_MOST = 0.2

CALIBRATION_IDS = tiny.ids(64, batch=4)


@dataclass(frozen=True)
class Specimen:
    stock: object
    source: Path
    tolerance: float
    int8_error: float | None = None  # the median over `CALIBRATION_IDS`, when only the activations are rounded

    def load(self, rules=None, implementation=None, **options):
        empty = tiny.empty(load_config(self.source), attn_implementation=implementation)
        return optimize_and_load_gguf(empty, rules, self.source, **options)


def specimen(variant, kind, folder, keeps_budget=False, **overrides):
    """Rounding decides an indexer's near-ties, so outside fp32 it keeps every entry, unless it `keeps_budget`."""
    case, own = VARIANTS[variant]
    sizes = {"max_position_embeddings": 16384}
    if kind in GGUF_TYPES and blocks.block_columns(kind) == 256:
        sizes["hidden_size"] = 256
    if families.CASES[case].keys() & {"linear_key_head_dim", "linear_head_dim"}:
        sizes["rms_norm_eps"] = 1e-3  # or the norm of a head's result magnifies its rounding when that is near 0
    if kind not in ("fp32", "F32") and not keeps_budget:
        sizes |= {name: 4608 for name in _BUDGETS if name in families.CASES[case]}
    config = families.config(case, **sizes | own | overrides)
    if hasattr(config, "moe_intermediate_size") and "moe_intermediate_size" not in overrides:
        config.moe_intermediate_size = 96  # enough to be sliced among NUMA nodes
    stock = tiny.stock(config).requires_grad_(False)
    _fix_routing(stock)
    for name, tensor in stock.named_parameters():
        if name.endswith("A_log"):  # the stock values forget a recurrent state within a token or two
            tensor.uniform_(-6, -2)

    originals = {name: tensor.clone() for name, tensor in stock.named_parameters()}
    if kind in GGUF_TYPES:
        source = _write_gguf(stock, kind, folder / "model.gguf")
    elif kind in WRITERS:
        stock.save_pretrained(folder / "floats")
        # Quantizers leave out gpt-oss's experts, which are not matrices, and they have a format of their own.
        # GPTQ packs the zeros of eight rows into a word, so it leaves out other matrices too.
        odd = {
            name for name, each in stock.named_parameters() if kind == "act-order" and each.ndim == 2 and len(each) % 8
        }
        writer = lambda name: WRITERS[kind] if name.endswith(".weight") and name not in odd else None  # noqa: E731
        saved = quantized(tiny.Saved(stock, folder / "floats"), folder / kind, writer)
        stock, source = saved.stock, saved.folder
    else:
        stored = copy.deepcopy(stock).to(torch.bfloat16 if kind == "bf16" else torch.float32)
        stored.save_pretrained(source := folder)
        stock.load_state_dict(stored.state_dict())
    if kind not in INTEGER_FORMATS:
        return Specimen(stock, source, EXACT if kind in ("fp32", "F32") else _HALF_CACHE)
    integer_weights = {name for name, tensor in stock.named_parameters() if not torch.equal(tensor, originals[name])}
    error = _int8_error(stock, integer_weights)
    return Specimen(stock, source, min(_INT8_ERRORS * error, _INT8_AT_MOST), error)


def _int8_error(stock, integer_weights):
    """What it costs the stock model to round the inputs of those weights to int8, with a scale for each 32."""

    def rounded(x):
        return torch.from_numpy(blocks.as_the_kernel_sees(x.numpy(), "Q8_0")).float()

    model = copy.deepcopy(stock)
    for name in {name.rpartition(".")[0] for name in integer_weights}:
        module = model.get_submodule(name)
        if not name.endswith(".indexer"):  # whose bare weights only select
            module.register_forward_pre_hook(lambda _, inputs: (rounded(inputs[0]), *inputs[1:]))
        if name.endswith(".experts") and not module.has_gate:  # and the input of the down projection
            module.act_fn.register_forward_hook(lambda _, inputs, activated: rounded(activated))
        elif name.endswith(".experts"):
            module._apply_gate = lambda x, gate=module._apply_gate: rounded(gate(x))
    return tiny.relative_error(tiny.logits(model, CALIBRATION_IDS), tiny.logits(stock, CALIBRATION_IDS))


def assert_within(tolerance, actual, expected):
    """At every position. Of many, the median is within a quarter of it."""
    assert actual.shape == expected.shape
    errors = tiny.relative_errors(actual, expected)
    assert (errors <= tolerance).all(), f"{errors.max():.2g} at {(~(errors <= tolerance)).nonzero()[:8].tolist()}"
    assert errors.numel() < 32 or errors.median() <= tolerance / 4


@torch.no_grad()
def assert_answer_within(specimen, answer):
    """Against one cold pass of the stock model. The answer has all the log-probabilities of each token."""
    if answer.tokens:
        logits = specimen.stock(torch.tensor([answer.prompt + answer.ids[:-1]]), logits_to_keep=len(answer.ids)).logits
        actual = torch.tensor([[value for _, value in sorted(token.top_logprobs)] for token in answer.tokens])
        assert actual.argmax(-1).tolist() == answer.ids
        assert_within(specimen.tolerance, *(each - each.mean(-1, keepdim=True) for each in (actual, logits[0])))


def _fix_routing(model):
    config, state = model.config, model.state_dict()
    routers = [tensor for name, tensor in state.items() if re.search(r"\.(gate|router|router\.proj)\.weight$", name)]
    if not routers:
        return
    experts, groups = len(routers[0]), getattr(config, "n_group", None) or 1
    size = experts // groups  # all of a token's are from one group, so that group wins
    chosen = torch.rand(config.vocab_size, size).argsort()[:, : active_experts(config)]
    chosen += size * torch.randint(groups, (config.vocab_size, 1))
    signs = torch.full((config.vocab_size, experts), -1.0).scatter(1, chosen, 1.0)
    model.get_input_embeddings().weight[:, :experts] = signs * torch.empty_like(signs).uniform_(0.15, 0.25)
    for router in routers:
        router.copy_(12 * torch.eye(*router.shape))
    for name, tensor in state.items():
        if _WRITES_HIDDEN.search(name):
            is_by_column = name.endswith("bias") or (config.model_type == "gpt_oss" and tensor.ndim == 3)
            tensor.narrow(-1 if is_by_column else -2, 0, _ROUTING_COLUMNS).mul_(1e-3)  # quantizers divide by a zero


def _write_gguf(stock, kind, path):
    """Random blocks replace each matrix that they fit, in the file and the model. Q8_0 stands in for wider ones."""
    contents = families.contents(stock)
    storages = {parameter.untyped_storage().data_ptr() for parameter in stock.parameters()}
    for name, view in contents.tensors.items():
        is_matrix = name.endswith(".weight") and not _NO_LINEAR.search(name) and view.ndim > 1
        fitting = [each for each in (kind, "Q8_0") if is_matrix and view.shape[-1] % blocks.block_columns(each) == 0]
        if fitting and view.untyped_storage().data_ptr() in storages:
            rows = blocks.random_rows(fitting[0], view.shape[:-1].numel(), view.shape[-1], seed=sum(name.encode()))
            if fitting[0] == "Q4_K":
                _center_q4_k(rows)
            rows[(view.abs().amax(-1) < 1e-2).flatten().numpy()] = 0
            view.copy_(torch.from_numpy(blocks.dequantize(rows, fitting[0])).view(view.shape))
            contents.tensors[name] = fitting[0], rows.reshape(*view.shape[:-1], -1)
    return contents.write(path)


def _center_q4_k(rows):
    """Random blocks have a large mean, unlike real ones, and a few positions would magnify rounding many times."""
    halves = rows.view("float16").reshape(-1, 72)  # of a block: its scale, the scale of its minimums, and the rest
    halves[:, 1] = 7.5 * halves[:, 0]  # the mean code
