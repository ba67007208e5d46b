"""NVFP4 as ModelOpt and compressed-tensors write it: E2M1 codes, an E4M3 scale for each 16, and an outer scale."""

from ktransformers.weights import views
from ktransformers.weights.nvfp4 import SPAN_COLUMNS, Nvfp4Tensor
from ktransformers.weights.quantized.grouped import GroupedTensor, TensorParts, as_bytes
from ktransformers.weights.tensor import FileTensor, LazyTensor
from ktransformers.weights.types import NVFP4, Rows


class _Blocks(GroupedTensor):
    """ModelOpt stores the codes and scales of Llama 4's and gpt-oss's fused experts transposed, a byte at a time."""

    def __init__(self, codes: FileTensor, scales: FileTensor, is_transposed: bool, parts: TensorParts) -> None:
        parts.check(codes, ("U8", "F4"))
        parts.check(scales, ("F8_E4M3",))
        self._code_bytes, self._scale_bytes = (
            views.transpose(part) if is_transposed else part for part in map(as_bytes, (codes, scales))
        )
        *leading, columns = shape = (*self._code_bytes.shape[:-1], 2 * self._code_bytes.columns)
        if not leading or columns % SPAN_COLUMNS or self._scale_bytes.shape != (*leading, columns // SPAN_COLUMNS):
            raise parts.error(
                scales,
                f"has the shape {list(scales.shape)}, which does not fit weights of {list(shape)}. NVFP4 can be read "
                f"only with a scale for each {SPAN_COLUMNS} columns",
            )
        super().__init__(codes, NVFP4, shape, SPAN_COLUMNS, scales, has_zero_points=False)

    def _read_codes(self, start: int, stop: int) -> Rows:
        return self._code_bytes.read(start, stop)

    def _read_scales(self, start: int, stop: int) -> Rows:
        return self._scale_bytes.read(start, stop)


def is_modelopts(codes: FileTensor, parts: TensorParts) -> bool:
    """Either scale shows it, so that the other is missed by name. MXFP4 has the same codes."""
    name = _scales_name(codes)
    has_scales = name in parts.tensors and parts.tensors[name].type.name == "F8_E4M3"
    return codes.type.name in ("U8", "F4") and (has_scales or f"{name}_2" in parts.tensors)


def read_modelopt(codes: FileTensor, parts: TensorParts) -> LazyTensor:
    scales = parts.require(_scales_name(codes), codes)
    is_transposed = len(codes.shape) == 3 and scales.shape[::2] == codes.shape[::2]
    weight = Nvfp4Tensor(_Blocks(codes, scales, is_transposed, parts), parts.require(f"{scales.name}_2", codes))
    return views.transpose(weight) if is_transposed else weight


def read_compressed(codes: FileTensor, scales: FileTensor, parts: TensorParts) -> LazyTensor:
    """compressed-tensors divides by its global scale."""
    outer = parts.require(f"{scales.name.removesuffix('scale')}global_scale", codes)
    return Nvfp4Tensor(_Blocks(codes, scales, False, parts), outer, is_reciprocal=True)


def _scales_name(codes: FileTensor) -> str:
    return f"{codes.name}_scale" if codes.name.endswith(".weight") else f"{codes.name}_weight_scale"
