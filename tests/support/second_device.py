"""A simulated second device. It holds real values, and refuses to mix them with the host's, as a GPU does.

Importing this registers the device for the life of the process.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend("sim", Backend())
DEVICE = torch.device("sim", 0)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=DEVICE, **layout)
        tensor.host_values = values
        return tensor

    def tolist(self):
        return self.host_values.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


def _on_host(value):
    if isinstance(value, Remote):
        return value.host_values
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _run(function, args, kwargs):
    target = kwargs.get("device")
    from_host = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and not isinstance(x, Remote) and x.dim()]
    if from_host and target is None and function is not aten.copy_.default:
        raise RuntimeError(f"{function} got tensors on two devices")
    host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
    result = function(*host_args, **host_kwargs)
    if function._schema.is_mutable and torch.is_tensor(result):
        return kwargs.get("out", args[0])
    return tree_map_only(torch.Tensor, Remote, result) if target in (None, DEVICE) else result


class Simulation(TorchDispatchMode):
    """Catches the operations that create a tensor on the device."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kwargs.get("device") == DEVICE or any(isinstance(x, Remote) for x in tree_leaves((args, kwargs))):
            return _run(function, args, kwargs)
        return function(*args, **kwargs)


# torch.tensor(..., device=) goes around the mode.
_library = torch.library.Library("aten", "IMPL")
for _name, _factory in (
    ("empty.memory_format", aten.empty.memory_format),
    ("empty_strided", aten.empty_strided.default),
):
    _library.impl(
        _name, lambda *args, make=_factory, **kwargs: Remote(make(*args, **kwargs | {"device": "cpu"})), "PrivateUse1"
    )
_library.impl(
    "_copy_from", lambda source, target, _=False: (_on_host(target).copy_(_on_host(source)), target)[1], "PrivateUse1"
)
