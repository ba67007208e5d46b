"""The stored tensors of a quantized checkpoint, as its readers claim and check them."""

from collections.abc import Mapping
from typing import Any

from ktransformers.errors import KTransformersError
from ktransformers.weights.tensor import FileTensor, LazyTensor

EXPONENT_TYPES = ("F8_E8M0", "U8")  # scales that are 2^(byte - 127)


class Parts:
    def __init__(self, tensors: Mapping[str, FileTensor], config: Mapping[str, Any]) -> None:
        self.tensors = tensors
        self.config = config
        method = config.get("quant_method") or ""
        self.method = str(getattr(method, "value", method)).lower().removeprefix("intel/")
        self.taken: set[str] = set()

    def take(self, name: str) -> FileTensor | None:
        self.taken.add(name)
        return self.tensors.get(name)

    def require(self, name: str, owner: FileTensor) -> FileTensor:
        if (tensor := self.take(name)) is None:
            raise self.error(owner, f"cannot be read without {name}, which is missing")
        return tensor

    def check(self, tensor: FileTensor, types: tuple[str, ...], shape: tuple[int, ...] | None = None) -> None:
        if tensor.type.name not in types:
            raise self.error(tensor, f"has the type {tensor.type.name}, and should have {' or '.join(types)}")
        if shape is not None and tensor.shape != shape:
            raise self.error(tensor, f"has the shape {list(tensor.shape)}, and should have {list(shape)}")

    @staticmethod
    def error(tensor: LazyTensor, problem: str) -> KTransformersError:
        where = f"{tensor.file}: " if isinstance(tensor, FileTensor) else ""
        return KTransformersError(f"{where}{tensor.name} {problem}.")
