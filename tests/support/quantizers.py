"""Writers of quantized checkpoints. Each turns a weight into its stored parts, and the values that those stand for."""

import json
import re
import shutil
from dataclasses import dataclass
from functools import cached_property

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.integrations.mxfp4 import _convert_moe_packed_tensors

from tests.support import tiny

_QUANTIZED = re.compile(r"(_proj(_with_mqa)?|\.w[123])\.weight$")


class CompressedTensors:
    """By the format's own library. That is imported late, so that only the tests that use it need it."""

    def __init__(self, format="pack-quantized", dtype=torch.bfloat16, **arguments):
        self.format, self.dtype, self.arguments = format, dtype, arguments

    @cached_property
    def scheme(self):
        from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

        return QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**self.arguments))

    @cached_property
    def config(self):
        group = self.scheme.model_dump(mode="json")
        return {"quant_method": "compressed-tensors", "format": self.format, "config_groups": {"group_0": group}}

    def __call__(self, weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization.utils import calculate_qparams

        arguments, compressor = self.scheme.weights, BaseCompressor.get_value_from_registry(self.format)
        groups = weight.to(self.dtype).unflatten(1, (-1, arguments.group_size or weight.shape[1]))
        scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
        state = {"weight": weight.to(self.dtype), "weight_scale": scale, "weight_zero_point": zero_point}
        parts = compressor.compress(state, self.scheme)
        in_fp32 = parts | {"weight_scale": parts["weight_scale"].float()}  # or the library rounds its products
        return parts, compressor.decompress(in_fp32, self.scheme)["weight"]


@dataclass
class Gptq:
    """Or AWQ. tests/fixtures has layers from the libraries themselves."""

    group_size: int = 32
    act_order: bool = False
    method: str = "gptq"

    @property
    def config(self):
        return {"quant_method": self.method, "bits": 4, "group_size": self.group_size, "desc_act": self.act_order}

    def __call__(self, weight):
        order = torch.randperm(weight.shape[1]) if self.act_order else torch.arange(weight.shape[1])
        group_of = order.argsort() // self.group_size
        groups = weight[:, order].unflatten(1, (-1, self.group_size))
        scales = ((groups.amax(-1) - groups.amin(-1)) / 15).half()
        zeros = (-groups.amin(-1) / scales).round().clamp(1, 15)
        codes = (weight / scales[:, group_of] + zeros[:, group_of]).round().clamp(0, 15)
        if self.method == "awq":
            places = [0, 2, 4, 6, 1, 3, 5, 7]
            parts = {"qweight": words(codes.T, places), "qzeros": words(zeros.T, places)}
        else:
            parts = {"qweight": words(codes).T, "qzeros": words(zeros.T - 1), "g_idx": group_of.int()}
        return parts | {"scales": scales.T}, (codes - zeros[:, group_of]) * scales[:, group_of]


def words(nibbles, places=range(8)):
    return (nibbles.long().unflatten(1, (-1, 8))[..., list(places)] << 4 * torch.arange(8)).sum(-1).int()


@dataclass
class BlockFp8:
    """DeepSeek-V3's. transformers' own dequantizer refuses the short last blocks that its weights have."""

    block: tuple = (32, 64)

    @property
    def config(self):
        return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": self.block}

    def __call__(self, weight):
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], self.block, ceil_mode=True)[0] / 448
        spread = torch.kron(scales, torch.ones(self.block))[: weight.shape[0], : weight.shape[1]]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


class Mxfp4:
    """gpt-oss's experts, at random. transformers says what they stand for."""

    config = {"quant_method": "mxfp4"}  # noqa: RUF012

    def __call__(self, weight):
        experts, columns, rows = weight.shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": scales}, _convert_moe_packed_tensors(blocks, scales).float()


@dataclass
class Nvfp4:
    """Quantized and dequantized by compressed-tensors. ModelOpt has other names, and multiplies by its outer scale."""

    method: str = "modelopt"
    group_size: int = 16

    @cached_property
    def _library(self):
        arguments = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": self.group_size}
        return CompressedTensors("nvfp4-pack-quantized", scale_dtype=torch.float8_e4m3fn, **arguments)

    @property
    def config(self):
        is_modelopt = self.method == "modelopt"
        return {"quant_method": "modelopt", "quant_algo": "NVFP4"} if is_modelopt else self._library.config

    def __call__(self, weight):
        from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.quantization.lifecycle.forward import dequantize
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        scheme, groups = self._library.scheme, weight.unflatten(1, (-1, self.group_size))
        # Random matrices have about the same range, and a scale taken from the wrong one must show.
        outer = generate_gparam(weight.min(), weight.max()) / (1 + 7 * torch.rand(1))
        scales, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, outer)
        state = {"weight": weight, "weight_scale": scales, "weight_global_scale": outer}
        parts = NVFP4PackedCompressor.compress(state, scheme)
        codes, scales = parts["weight_packed"], parts["weight_scale"]
        levels = unpack_fp4_from_uint8(codes, *weight.shape, dtype=torch.float32)
        values = dequantize(levels, scales.float(), args=scheme.weights, global_scale=outer, dtype=torch.float32)
        if self.method != "modelopt":
            return parts | {"input_global_scale": torch.tensor([7.0])}, values
        outer_scales = {"weight_scale_2": 1 / outer[0], "input_scale": torch.tensor(0.1)}
        return {"weight": codes, "weight_scale": scales} | outer_scales, values


def quantized(saved, folder, choose, eligible=_QUANTIZED):
    """A copy of a saved model in which choose(name) quantizes each matrix. Its stock model has the same values."""
    stored, values, configs = {}, {}, []
    for name, tensor in load_file(saved.folder / "model.safetensors").items():
        stored[name] = values[name] = tensor
        writer = choose(name) if eligible.search(name) or name.endswith("_proj") else None
        if writer:
            parts, values[name] = writer(stored.pop(name))
            stored |= {name.removesuffix("weight") + suffix: part.contiguous() for suffix, part in parts.items()}
            configs.append(writer.config)

    shutil.copytree(saved.folder, folder)
    save_file({name: tensor.float().contiguous() for name, tensor in values.items()}, folder / "model.safetensors")
    config = AutoConfig.from_pretrained(folder)
    stock = type(saved.stock).from_pretrained(folder, config=config, dtype=torch.float32, disable_mmap=True)
    (folder / "model.safetensors").unlink()
    save_file(stored, folder / "model.safetensors")
    set_quantization(folder, configs[0])
    return tiny.Saved(stock, folder)


def set_quantization(folder, quantization):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
