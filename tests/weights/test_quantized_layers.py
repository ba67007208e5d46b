"""Single layers of quantized safetensors, against their formats' own libraries."""

import json
from pathlib import Path

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.utils.match import match_targets
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from ktransformers import KTransformersError
from ktransformers.kernels.cpu import select_cpu
from ktransformers.weights import views
from ktransformers.weights.packed import pack_by_rows
from ktransformers.weights.quantized import join_parts
from ktransformers.weights.sources import open_weights
from tests.support.quantizers import BlockFp8, CompressedTensors, Gptq, words

FIXTURE = Path(__file__).parents[1] / "fixtures" / "quantized_layers.safetensors"
with safe_open(FIXTURE, "pt") as file:
    CONFIGS = {name: json.loads(config) for name, config in file.metadata().items()}


@pytest.fixture
def read(tmp_path):
    """The weight that a layer's parts join_parts into."""

    def write_and_fold(parts, config, module="layer"):
        path = tmp_path / "layer.safetensors"
        save_file({f"{module}.{name}": part.contiguous() for name, part in parts.items()}, path)
        joined = join_parts(open_weights(path).tensors, config)
        assert list(joined) == [f"{module}.weight"]
        return joined[f"{module}.weight"]

    return write_and_fold


def fixture_layer(name):
    parts = {key.partition(".")[2]: part for key, part in load_file(FIXTURE).items() if key.startswith(f"{name}.")}
    return parts, parts.pop("expected").float()


def check(tensor, expected, kind):
    """Exactly the same values, in any run of rows, and from the packed copy."""
    assert tensor.type.name == kind
    assert torch.equal(tensor.to_torch(torch.float32), expected)
    for start, stop in [(0, 1), (3, 5), (7, 18), (len(expected) - 2, len(expected))]:
        assert torch.equal(tensor.decode(start, stop), expected[start:stop])
    [matrix] = pack_by_rows(select_cpu(1), tensor, [0, tensor.rows], lambda _: None)
    assert torch.equal(matrix.dequantize(), expected)
    x = torch.randn(9, tensor.columns).sign()  # int8 holds these exactly
    assert (matrix.linear(x) - x @ expected.T).norm() < 1e-5 * (x @ expected.T).norm()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("gptq_symmetric", "INT4_G128"),
        ("gptq_act_order", "INT4_G32"),
        ("gptq_8bit", "INT8_G64"),
        ("gptq_channel", "INT4_G128"),
        ("auto_round_gptq", "INT4_G128"),
        ("auto_round", "INT4_G64"),
        ("awq", "INT4_G128"),
    ],
)
def test_layers_that_the_libraries_packed(name, kind, read):
    parts, expected = fixture_layer(name)
    check(read(parts, CONFIGS[name]), expected, kind)


@pytest.mark.parametrize(
    ("name", "config", "kind"),
    [
        ("awq", {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}, "INT4_G128"),
        ("awq", {"quant_method": "AWQ", "version": "GEMM", "q_group_size": 128}, "INT4_G128"),
        ("auto_round", {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}, "INT4_G64"),
        ("auto_round", {"quant_method": "gptq", "format": "gptq_v2", "version": "1.7.0"}, "INT4_G64"),
        ("auto_round_gptq", {"quant_method": "intel/auto-round", "backend": "auto_round:gptq:exllamav2"}, "INT4_G128"),
        ("gptq_8bit", {"quant_method": "gptq", "bits": 4, "group_size": 128, "version": "1.7.0"}, "INT8_G64"),
    ],
)
def test_other_ways_to_declare_the_same_layer(name, config, kind, read):
    parts, expected = fixture_layer(name)
    check(read(parts, config), expected, kind)


@pytest.mark.parametrize("by_gptqmodel", [False, True])
def test_a_gptq_zero_point_of_zero(by_gptqmodel, read):
    zeros = torch.arange(32)[None] % 5
    stored = words(zeros) - 0x11111111 if by_gptqmodel else words(zeros - 1 & 15)
    parts = {"qweight": torch.zeros(4, 32).int(), "qzeros": stored, "scales": torch.ones(1, 32)}
    config = {"quant_method": "gptq", "meta": {"quantizer": ["gptqmodel:4.0.0"] * by_gptqmodel}}
    check(read(parts, config), -zeros.T.float().expand(32, 32), "INT4_G32")


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ({"num_bits": 4, "group_size": 32}, "INT4_G32_SYM"),
        ({"num_bits": 4, "group_size": 32, "symmetric": False}, "INT4_G32_BF16"),
        ({"num_bits": 4, "group_size": 32, "dtype": torch.float16}, "INT4_G32_F16"),
        ({"num_bits": 4, "group_size": 96, "dtype": torch.float32, "symmetric": False}, "INT4_G32"),
        ({"num_bits": 4, "group_size": 64}, "INT4_G64"),
        ({"num_bits": 4, "group_size": 128, "symmetric": False}, "INT4_G128"),
        ({"num_bits": 4, "strategy": "channel"}, "INT4_G128"),
        ({"num_bits": 8, "group_size": 32, "symmetric": False}, "INT8_G32"),
        ({"num_bits": 8, "strategy": "channel"}, "INT8_G128"),
        ({"num_bits": 8, "strategy": "channel", "symmetric": False, "format": "int-quantized"}, "INT8_G128"),
        ({"num_bits": 8, "strategy": "channel", "type": "float", "format": "float-quantized"}, "FP8_G128"),
    ],
)
def test_compressed_tensors(arguments, kind, read):
    writer = CompressedTensors(**arguments)
    parts, expected = writer(torch.randn(37, 384))
    check(read(parts | {"input_scale": torch.ones(1)}, writer.config), expected, kind)


def test_compressed_tensors_in_act_order(read):
    writer, order = CompressedTensors(num_bits=4, group_size=64), torch.randperm(256)
    parts, expected = writer(torch.randn(20, 256))
    codes = (parts["weight_packed"][..., None] >> 4 * torch.arange(8) & 15).flatten(1)
    parts |= {"weight_packed": words(codes[:, order]), "weight_g_idx": (order // 64).int()}
    check(read(parts, writer.config), expected[:, order], "INT4_G64")


@pytest.mark.parametrize("target", ["layer", "re:.*yer$"])
def test_a_layer_takes_the_group_that_names_it(target, read):
    writer = CompressedTensors(num_bits=8, group_size=64)
    parts, expected = writer(torch.randn(20, 256))
    other = CompressedTensors(num_bits=4, group_size=128).config["config_groups"]["group_0"]  # the same shapes
    groups = {"other": other, "own": writer.config["config_groups"]["group_0"] | {"targets": [target]}}
    check(read(parts, writer.config | {"config_groups": groups}), expected, "INT8_G64")


def test_of_two_patterns_a_layer_takes_the_one_that_the_library_does(read):
    writers = {"re:lay.*": CompressedTensors(num_bits=4, group_size=128)}
    writers["re:.*yer"] = CompressedTensors(num_bits=8, group_size=64)  # the same shapes
    parts, expected = writers[match_targets("layer", torch.nn.Linear(1, 1), writers)[0]](torch.randn(20, 256))
    groups = {name: each.config["config_groups"]["group_0"] | {"targets": [name]} for name, each in writers.items()}
    check(read(parts, writers["re:lay.*"].config | {"config_groups": groups}), expected, "INT8_G64")


def test_an_embedding_takes_the_group_of_its_class(read):
    writer = CompressedTensors(num_bits=8, group_size=64)
    parts, expected = writer(torch.randn(20, 256))
    linears = CompressedTensors(num_bits=4, group_size=128).config["config_groups"]["group_0"]  # the same shapes
    groups = {"linears": linears, "own": writer.config["config_groups"]["group_0"] | {"targets": ["Embedding"]}}
    check(read(parts, writer.config | {"config_groups": groups}, "model.embed_tokens"), expected, "INT8_G64")


def test_a_block_structure_in_the_older_notation(read):
    parts, expected = BlockFp8((128, 128))(torch.randn(200, 192))
    scheme = {"type": "float", "strategy": "block", "block_structure": "128x128"}
    assert QuantizationArgs(**scheme).block_structure == [128, 128]
    config = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": scheme}}}
    check(read(parts, config), expected, "FP8_G64")


@pytest.mark.parametrize("columns", [192, 320])
@pytest.mark.parametrize("key", ["dynamic", "extra_config"])  # GPTQModel's and AutoRound's
def test_a_layers_own_group_size_that_leaves_a_short_last_group(columns, key, read):
    parts, expected = Gptq(group_size=128)(torch.randn(32, columns + 64))
    parts = without(parts, "g_idx") | {"qweight": parts["qweight"][: columns // 8]}
    config = Gptq(group_size=32).config | {key: {"-:other": {}, "layer": {"group_size": 128}}}
    check(read(parts, config), expected[:, :columns], "INT4_G64")


@pytest.mark.parametrize(("shape", "kind"), [((576, 256), "FP8_G128"), ((200, 192), "FP8_G64")])
def test_fp8_blocks_that_are_cut_short(shape, kind, read):
    writer = BlockFp8((128, 128))
    parts, expected = writer(torch.randn(shape))
    check(read(parts, writer.config), expected, kind)


@pytest.mark.parametrize(
    ("name", "scales", "kind"),
    [
        ("weight_scale_inv", torch.rand(2, 2), "FP8_G128"),
        ("weight_scale", torch.rand(256, 1).bfloat16(), "FP8_G128"),
        ("weight_scale", torch.rand(()), "FP8_G128"),
        ("weight_scale_inv", torch.randint(120, 130, (256, 8)).byte(), "FP8_G32"),
        ("scale", torch.randint(120, 130, (2, 2)).byte().view(torch.float8_e8m0fnu), "FP8_G128"),
        ("scale", torch.randint(120, 130, (256, 8)).byte().view(torch.float8_e8m0fnu), "MXFP4_G32"),
    ],
)
def test_scaled_floats_equal_transformers(name, scales, kind, read):
    is_fp4 = kind.startswith("MXFP4")
    codes = torch.randint(-128, 128, (256, 128)).char() if is_fp4 else torch.randn(256, 256).to(torch.float8_e4m3fn)
    expected = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    check(read({"weight": codes, name: scales}, {"quant_method": "fp8"}), expected, kind)


@pytest.mark.parametrize(("block", "kind"), [((64, 32), "FP8_G64"), ((128, 128), "FP8_G64"), ((1, 32), "F32")])
def test_transposed_fp8_experts_stay_fp8_if_their_blocks_are_tall(block, kind, read):
    experts, values = zip(*map(BlockFp8(block), torch.randn(3, 192, 160)), strict=True)
    stored = read({name: torch.stack([each[name] for each in experts]) for name in experts[0]}, BlockFp8(block).config)
    tensor, expected = views.transpose(stored), torch.stack(values).mT.flatten(0, 1)
    assert tensor.type.name == kind and views.transpose(tensor) is stored
    for start, stop in [(0, 480), (0, 40), (40, 150), (150, 170), (330, 331)]:
        assert torch.equal(tensor.decode(start, stop), expected[start:stop])


def without(parts, name):
    return {key: part for key, part in parts.items() if key != name}


WEIGHT = torch.randn(32, 128)
GPTQ, FP8, PACKED = Gptq(act_order=True), BlockFp8(), CompressedTensors(num_bits=4, group_size=32, symmetric=False)
GPTQ_PARTS, FP8_PARTS, PACKED_PARTS = (writer(WEIGHT)[0] for writer in (GPTQ, FP8, PACKED))
THREE_GROUPS = {name: GPTQ_PARTS[name][:3] for name in ("scales", "qzeros")}
ROTATION = {"config_groups": {"u": {"apply": [{"location": "input"}]}}}
SHIFTED = CompressedTensors("float-quantized", type="float", strategy="channel", symmetric=False)


@pytest.mark.parametrize(
    ("parts", "config", "words"),
    [
        ({"weight": WEIGHT}, {"quant_method": "bitsandbytes"}, "'bitsandbytes', which cannot be read"),
        (GPTQ_PARTS, None, "no quantization_config"),
        (GPTQ_PARTS, GPTQ.config | {"checkpoint_format": "marlin"}, "'marlin' layout"),
        (GPTQ_PARTS, GPTQ.config | {"group_size": "32"}, "does not fit the checkpoint's quantization_config"),
        (GPTQ_PARTS, GPTQ.config | {"rotation": "hadamard"}, "rotated"),
        (GPTQ_PARTS | {"qzeros": GPTQ_PARTS["qzeros"].contiguous().view(torch.int8)}, GPTQ.config, "pack_dtype"),
        (without(GPTQ_PARTS, "g_idx") | THREE_GROUPS, Gptq().config, "3 groups"),
        (GPTQ_PARTS, {"quant_method": "awq", "version": "gemv"}, "'gemv' layout"),
        (GPTQ_PARTS, {"quant_method": "awq"}, "layer.qweight has the shape"),
        (without(GPTQ_PARTS, "qzeros"), GPTQ.config, "without layer.qzeros"),
        (without(GPTQ_PARTS, "g_idx"), GPTQ.config, "without layer.g_idx"),
        (GPTQ_PARTS | {"qzeros": GPTQ_PARTS["qzeros"][:, :3]}, GPTQ.config, "3-bit"),
        (GPTQ_PARTS | {"g_idx": GPTQ_PARTS["g_idx"] // 2}, GPTQ.config, "does not give each group 32 columns"),
        (without(FP8_PARTS, "weight_scale_inv"), FP8.config, "without layer.weight_scale_inv"),
        (FP8_PARTS, BlockFp8((128, 128)).config, "does not fit weights of [32, 128] in blocks of [128, 128]"),
        (FP8_PARTS | {"weight": WEIGHT.to(torch.float8_e5m2)}, FP8.config, "F8_E5M2"),
        ({"weight": WEIGHT.char(), "weight_scale": WEIGHT[:, :1]}, None, "holds integer codes"),
        (PACKED_PARTS, None, "no group of a quantization_config"),
        (PACKED_PARTS, CompressedTensors(num_bits=8, group_size=32).config, "layer.weight_scale has the shape"),
        (PACKED_PARTS, CompressedTensors(num_bits=2, group_size=32).config, "2-bit int"),
        (PACKED_PARTS, PACKED.config | {"transform_config": ROTATION}, "rotated"),
        (SHIFTED(WEIGHT)[0], SHIFTED.config, "floats with zero points"),
        (without(PACKED_PARTS, "weight_zero_point"), PACKED.config, "without layer.weight_zero_point"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(parts, config, words, read):
    with pytest.raises(KTransformersError) as error:
        read(parts, config).decode(0, 1)
    assert words in str(error.value)
