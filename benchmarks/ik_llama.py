"""ik_llama.cpp through its library. Its llama-bench cannot turn sparse attention on, or keep a filled cache."""

import ctypes
import re
from pathlib import Path

from engines import TokenEvaluator

_C_TYPES = {"bool": ctypes.c_bool, "float": ctypes.c_float}
_Pointer, _Size, _Int = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int32


def library_path(checkout: Path) -> Path:
    return checkout / "build/src/libllama.so"


def _structure(header: str, name: str) -> type[ctypes.Structure]:
    """Read from the header, because the fields change from month to month. All its integers and enums have 32 bits."""
    fields = []
    for declaration in re.findall(rf"struct {name} {{(.*?)}}", header, re.DOTALL)[0].split(";")[:-1]:
        kind, *_, field = declaration.replace("*", " ").split()
        is_pointer = "*" in declaration or kind.endswith("_callback")
        fields.append((field, _Pointer if is_pointer else _C_TYPES.get(kind, _Int)))
    return type(name, (ctypes.Structure,), {"_fields_": fields})


class IkLlamaCpp(TokenEvaluator):
    """`settings` are fields of `llama_model_params` or `llama_context_params`. The defaults are llama-bench's."""

    def __init__(self, checkout: Path, path: Path, threads: int, context: int, settings: dict[str, int]) -> None:
        header = re.sub(r"//.*", "", (checkout / "include/llama.h").read_text())
        model_type, context_type, batch_type = (
            _structure(header, f"llama_{name}") for name in ("model_params", "context_params", "batch")
        )
        self._api = api = ctypes.CDLL(str(library_path(checkout)))
        for name, (result, *arguments) in {
            "model_default_params": [model_type],
            "context_default_params": [context_type],
            "model_load_from_file": [_Pointer, ctypes.c_char_p, model_type],
            "init_from_model": [_Pointer, _Pointer, context_type],
            "n_vocab": [_Int, _Pointer],
            "batch_get_one": [batch_type, _Pointer, _Int, _Int, _Int],
            "decode": [_Int, _Pointer, batch_type],
            "synchronize": [None, _Pointer],
            "kv_cache_clear": [None, _Pointer],
            "state_seq_get_size": [_Size, _Pointer, _Int, _Int],
            "state_seq_get_data": [_Size, _Pointer, _Pointer, _Size, _Int, _Int],
            "state_seq_set_data": [_Size, _Pointer, _Pointer, _Size, _Int, _Int],
        }.items():
            function = getattr(api, f"llama_{name}")
            function.restype, function.argtypes = result, arguments

        api.llama_backend_init()
        of_model, of_context = api.llama_model_default_params(), api.llama_context_default_params()
        for name, value in ({"n_ctx": context, "n_threads": threads, "n_threads_batch": threads} | settings).items():
            if not (owners := [each for each in (of_model, of_context) if hasattr(each, name)]):
                raise ValueError(f"{name} is a field of neither llama_model_params nor llama_context_params")
            for owner in owners:
                setattr(owner, name, value)
        of_model.mla = of_context.mla_attn
        model = api.llama_model_load_from_file(bytes(path), of_model)
        self._context = model and api.llama_init_from_model(model, of_context)
        if not self._context:
            raise RuntimeError(f"ik_llama.cpp could not load {path}")
        self._batch_size = of_context.n_batch
        super().__init__(api.llama_n_vocab(model))

    def _evaluate(self, ids: list[int], position: int) -> None:
        for start in range(0, len(ids), self._batch_size):
            piece = ids[start : start + self._batch_size]
            tokens = (_Int * len(piece))(*piece)
            if self._api.llama_decode(
                self._context, self._api.llama_batch_get_one(tokens, len(piece), position + start, 0)
            ):
                raise RuntimeError("llama_decode failed")
        self._api.llama_synchronize(self._context)

    def _clear(self) -> None:
        self._api.llama_kv_cache_clear(self._context)

    def _save(self) -> ctypes.Array:
        state = (ctypes.c_uint8 * self._api.llama_state_seq_get_size(self._context, 0, 0))()
        self._api.llama_state_seq_get_data(self._context, state, len(state), 0, 0)
        return state

    def _restore(self, state: ctypes.Array) -> bool:
        return self._api.llama_state_seq_set_data(self._context, state, len(state), 0, 0) > 0
