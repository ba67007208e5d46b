"""A stand-in for the `weight` of a packed module, for stock code that reaches for it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from ktransformers.errors import KTransformersError
from ktransformers.weights.packed import PackedMatrix


class PackedWeight(torch.Tensor):
    """A read-only fp32 tensor without storage. `linear` and `embedding` use the kernels; all else dequantizes it."""

    matrix: PackedMatrix
    _product: Callable[[torch.Tensor], torch.Tensor]

    def __new__(cls, matrix: PackedMatrix, native: bool = True) -> "PackedWeight":
        shape = matrix.rows, matrix.columns
        weight = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=torch.device("cpu"))
        weight.matrix = matrix
        weight._product = matrix.linear if native else matrix.linear_in_torch
        return weight

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self._product(x) if bias is None else self._product(x).add_(bias)

    def embedding(self, ids: torch.Tensor) -> torch.Tensor:
        if ids.dtype not in (torch.int64, torch.int32):
            raise KTransformersError(f"token ids must be integers, not {ids.dtype}.")
        try:
            return self.matrix.dequantize(ids)
        except IndexError:
            outside = ids[(ids < 0) | (ids >= self.matrix.rows)][0]
            raise KTransformersError(f"token id {outside} is outside the vocabulary of {self.matrix.rows}.") from None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(args) >= 2 and isinstance(args[1], cls):
            if func is functional.linear:
                return args[1].linear(args[0], *args[2:], **kwargs)
            if func is functional.embedding and kwargs.get("max_norm") is None:
                return args[1].embedding(args[0])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is torch.ops.aten.detach.default:
            return cls(args[0].matrix)
        if func._schema.is_mutable and any(isinstance(x, cls) for x in tree_leaves((args[0], kwargs.get("out")))):
            raise KTransformersError("packed weights are read-only. A rule with `class: default` keeps a module dense.")
        args, kwargs = tree_map_only(cls, lambda weight: weight.matrix.dequantize(), (args, kwargs))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedWeight({self.matrix.type.name}, {list(self.shape)})"
