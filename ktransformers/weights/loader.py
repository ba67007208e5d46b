"""A model's checkpoint, the loader that operators read it through, and how packed weights get onto a GPU."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import nn

from ktransformers.errors import FatalGpuError, KTransformersError, unknown_name, warn
from ktransformers.kernels.cpu import native
from ktransformers.kernels.devices import CPU, compute_dtype
from ktransformers.kernels.gpu.device import Gpu
from ktransformers.kernels.self_check import Measure, attempt, require_close
from ktransformers.weights.files import ModelFile
from ktransformers.weights.packed import TILE_COLUMNS, PackedMatrix, Progress, pack_by_rows
from ktransformers.weights.sources import StoredModel
from ktransformers.weights.tensor import LazyTensor
from ktransformers.weights.types import TYPES, GroupType, WeightType
from ktransformers.weights.views import Quantized, Widened

if TYPE_CHECKING:
    from ktransformers.kernels.gpu.matrix import GpuMatrix


@dataclass
class Checkpoint:
    """A model's stored weights, under the model's own names and in its own layouts."""

    stored: StoredModel
    stored_experts: StoredModel | None
    tensors: dict[str, LazyTensor]  # by state-dict name; tied weights are one object
    cpu: native.Cpu
    quantize: WeightType | None
    _quantized: dict[LazyTensor, LazyTensor] = field(default_factory=dict)

    @property
    def files(self) -> list[ModelFile]:
        return self.stored.files + (self.stored_experts.files if self.stored_experts else [])

    def for_kernel(self, tensor: LazyTensor, *, exact: bool = False) -> LazyTensor:
        """The tensor as the kernels will hold it: as stored, unless the user asked for floats to be quantized."""
        if tensor.type.is_float and self.quantize and not exact and tensor.columns % self.quantize.block_columns == 0:
            return self._quantized.setdefault(tensor, Quantized(tensor, self.quantize, self.cpu))
        if tensor.type.name in TILE_COLUMNS:
            return tensor
        if tensor.type.is_float or isinstance(tensor.type, GroupType):  # F64, or groups under 32 columns
            return Widened(tensor)
        sources = " or ".join(str(source) for source in (self.stored, self.stored_experts) if source)
        raise KTransformersError(
            f"{tensor.name} in {sources} has the type {tensor.type.name}, which has no kernel. "
            f"These have one: {', '.join(name for name in TILE_COLUMNS if name in TYPES)}."
        )


def upload(gpu: Gpu, matrix: PackedMatrix, rows: int | None = None) -> "GpuMatrix":
    """Copies the first matrix to the GPU, or only its first rows."""
    from ktransformers.kernels.gpu.matrix import GpuMatrix, Multiplier

    rows, orders = min(rows or matrix.rows, matrix.rows), None if matrix.orders is None else matrix.orders[:1]
    panels = matrix.bytes()[0].view(-(-matrix.rows // 16), -1)[: -(-rows // 16)]
    return GpuMatrix(Multiplier(gpu, matrix.type.name, 1, rows, matrix.columns, orders), panels.to(gpu.device))


def upload_groups(gpu: Gpu, matrix: PackedMatrix) -> "GpuMatrix":
    """Copies all the matrices, which are parts of one linear layer and so have the same order of columns."""
    from ktransformers.kernels.gpu.matrix import GpuMatrix, Multiplier

    orders = None if matrix.orders is None else matrix.orders[:1]
    multiplier = Multiplier(gpu, matrix.type.name, matrix.count, matrix.rows, matrix.columns, orders)
    return GpuMatrix(multiplier, matrix.bytes().to(gpu.device))


def check_gpu_linear(
    gpu: Gpu, matrix: PackedMatrix, tokens: int = 3, rows: int = 64, tolerance: float = 0.02, of: Measure = "whole"
) -> None:
    """Raises unless the GPU's kernel agrees with the CPU's dequantization. Rounding to bf16 costs about 0.003."""
    random = torch.Generator().manual_seed(0)
    x = torch.randn(tokens, matrix.columns, generator=random, dtype=torch.bfloat16, device="cpu")
    actual = upload(gpu, matrix, rows).linear(x.to(gpu.device)).cpu()
    expected = x.float() @ matrix.dequantize(torch.arange(actual.shape[1])).T
    if expected.isfinite().all():  # weights that are not finite are reported when they are used
        require_close(f"its result for a batch of {tokens}", actual, expected, tolerance, of)


class GpuTypes:
    """Which weight types each GPU has a working kernel for. A type is checked on its first weights."""

    def __init__(self) -> None:
        self._problems: dict[tuple[Gpu, str], str | None] = {}

    @property
    def have_failed(self) -> bool:
        return any(self._problems.values())

    def can_run(self, gpu: Gpu, matrix: PackedMatrix, is_required: bool) -> bool:
        """If not, it warns once; or it raises, if a rule has asked for the kernel by name."""
        key, is_first_problem = (gpu, matrix.type.name), not self.have_failed
        if key not in self._problems:
            check = partial(check_gpu_linear, gpu, matrix)
            _, self._problems[key] = attempt(check, fatal=(torch.OutOfMemoryError, FatalGpuError))
        if (problem := self._problems[key]) is None:
            return True
        message = f"the kernel for {matrix.type.name} weights cannot be used on {gpu.name}: {problem.rstrip('.')}"
        if is_required:
            raise KTransformersError(message)
        if is_first_problem:
            warn(f"{message}. Where a kernel fails, linear layers are held in bf16, and experts stay on the CPU.")
        return False


class WeightLoader:
    """Operators get it as `gguf_loader`, whatever the files' format. docs/rules.md says what is public."""

    def __init__(
        self, checkpoint: Checkpoint, devices: Mapping[str, torch.device], exact: Collection[str] = ()
    ) -> None:
        self.checkpoint = checkpoint
        self.devices = devices  # by module key
        self.exact = exact  # the names of the tensors that are fp32 on any device
        self.gpu_types = GpuTypes()
        self.progress: Progress = lambda weights: None
        self.on_filled: Callable[[str], None] = lambda key: None
        self.taken: set[str] = set()  # the files' names of the tensors that operators have read for themselves
        # Tied weights are loaded once.
        self._packed: dict[LazyTensor, PackedMatrix] = {}
        self._parameters: dict[tuple[LazyTensor, torch.device], nn.Parameter] = {}
        self._filled: set[tuple[str, str]] = set()

    def for_checkpoint(self, checkpoint: Checkpoint, devices: Mapping[str, torch.device]) -> "WeightLoader":
        """A loader of other modules. A tensor that both checkpoints have is packed once."""
        loader = WeightLoader(checkpoint, devices)
        loader._packed = self._packed
        return loader

    def has_tensor(self, name: str) -> bool:
        return self._find(name) is not None

    def shape(self, name: str) -> tuple[int, ...]:
        return self._named(name).shape

    def load_gguf_tensor(
        self, name: str, device: torch.device | str = "cpu", target_dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """Dequantizes a tensor: in the model's layout for a state-dict name, and as stored for a name in the file."""
        self.taken.add(self._named(name).name)
        return self._dense(name, device, target_dtype)

    def packed(self, tensor: LazyTensor) -> PackedMatrix:
        if tensor not in self._packed:
            self._packed[tensor] = self.pack_uncached(tensor)
        return self._packed[tensor]

    def pack_uncached(self, tensor: LazyTensor) -> PackedMatrix:
        """For weights on their way to a GPU, which need not stay in RAM."""
        if tensor in self._packed:
            return self._packed[tensor]
        return pack_by_rows(self.checkpoint.cpu, tensor, [0, tensor.shape[-2]], self.progress)[0]

    def fill(self, module: nn.Module, key: str, device: torch.device | None = None) -> None:
        """Loads the module's own parameters and buffers, once, as dense tensors on its planned device."""
        device = device or self.devices.get(key, CPU)
        for attribute, current in own_tensors(module).items():
            name = join_key(key, attribute)
            if (key, attribute) in self._filled:
                continue
            self._filled.add((key, attribute))
            if name not in self.checkpoint.tensors:  # a computed buffer, or what an operator added
                if not current.is_meta and not isinstance(current, nn.Parameter):
                    setattr(module, attribute, _placed(current, device))
            elif isinstance(current, nn.Parameter):
                setattr(module, attribute, self._parameter(name, device))
            else:
                setattr(module, attribute, self._dense(name, device))
        self.on_filled(key)

    def _find(self, name: str) -> LazyTensor | None:
        return self.checkpoint.tensors.get(name) or self.checkpoint.stored.tensors.get(name)

    def _named(self, name: str) -> LazyTensor:
        if (tensor := self._find(name)) is None:
            raise KTransformersError(
                f"{self.checkpoint.stored}: {unknown_name('tensor', name, self.checkpoint.tensors)}"
            )
        return tensor

    def _dtype(self, name: str, device: torch.device | str) -> torch.dtype:
        return dense_dtype(self._named(name), torch.device(device), name in self.exact)

    def _dense(self, name: str, device: torch.device | str, dtype: torch.dtype | None = None) -> torch.Tensor:
        tensor = self._named(name)
        self.progress(tensor.rows * tensor.columns)
        return tensor.to_torch(dtype or self._dtype(name, device), device)

    def _parameter(self, name: str, device: torch.device) -> nn.Parameter:
        identity = self.checkpoint.tensors[name], device
        if identity not in self._parameters:
            self._parameters[identity] = nn.Parameter(self._dense(name, device), requires_grad=False)
        return self._parameters[identity]

    def __deepcopy__(self, memo: dict[int, object]) -> "WeightLoader":
        return self


def dense_dtype(tensor: LazyTensor, device: torch.device, is_exact: bool = False) -> torch.dtype:
    """Integer tensors stay as stored."""
    if tensor.type.dtype is not None and not tensor.type.is_float:
        return tensor.type.dtype
    return torch.float32 if is_exact else compute_dtype(device)


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return {
        **dict(module.named_parameters(recurse=False, remove_duplicate=False)),
        **dict(module.named_buffers(recurse=False, remove_duplicate=False)),
    }


def join_key(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def _placed(buffer: torch.Tensor, device: torch.device) -> torch.Tensor:
    # Computed buffers, such as RoPE frequencies, need fp32 on every device.
    return buffer.to(device, torch.float32 if buffer.is_floating_point() else buffer.dtype)
