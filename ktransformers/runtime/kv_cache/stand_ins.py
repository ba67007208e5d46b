"""Cache layers that take the place of older transformers' own, whose layouts native steps cannot work in.

Those keep what their indexers pool for every token, or keep gates with their biases added. A stand-in keeps entries and
tails as newer versions do, and serves the older modules from them where that can be done.
"""

from typing import Any, NoReturn

import torch
import transformers
from torch.nn import functional
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ktransformers import compat
from ktransformers.errors import KTransformersError
from ktransformers.runtime.kv_cache.spec import PagedSpec

OLD_COMPRESSED = ("DeepseekV4CSACache", "DeepseekV4HCACache")
_UPGRADE = f'pip install "transformers=={compat.NEWER_MODELS_VERSION}.*"'


class NativeIndexedLayer(DynamicLayer):  # type: ignore[misc]
    """It refuses the modules. Qwen3.8's want each token's key, from before it was pooled, normed and rotated."""

    keys: Any
    _stands_in_for: type
    _padding: torch.Tensor  # of each sequence, whose entries start after it
    compressed_states: dict[str, torch.Tensor]
    compression_tails: dict[str, torch.Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        _start(self, DynamicLayer)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        _refuse_modules("this cache")

    def update_indexer(self, *args: Any, **kwargs: Any) -> Any:
        _refuse_modules("this cache")

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise KTransformersError(
                f"with transformers {transformers.__version__}, this model's cache cannot be cropped. "
                f"Upgrade it with: {_UPGRADE}"
            )
        super().crop(0)

    def reset(self) -> None:
        self.keys, self.values, self.is_initialized = None, None, False
        self._become_stock().reset()

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.keys)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        super().batch_select_indices(indices)
        self._padding = self._padding[torch.as_tensor(indices).cpu()]
        for tensors in (self.compressed_states, self.compression_tails):
            tensors.update({name: tensor[indices] for name, tensor in tensors.items()})

    def _become_stock(self) -> Any:
        self.compressed_states, self.compression_tails = {}, {}
        self.__class__ = self._stands_in_for
        return self


class NativePooledLayer(NativeIndexedLayer):
    """GLM-5.3-Flash's. It becomes the stock layer when the modules use it, and they then run all later calls."""

    def update(self, keys: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if keys.shape[1::2] != self.keys.shape[1::2]:  # the stock attention caches expanded keys, and ours latents
            _refuse_modules("this cache")
        return self._unpooled().update(keys, *args, **kwargs)

    def update_indexer(self, *args: Any, **kwargs: Any) -> Any:
        return self._unpooled().update_indexer(*args, **kwargs)

    def _unpooled(self) -> Any:
        """A stock row is a token's key, its gates, and whether it is no padding.

        A pool's weights add up to 1, so tokens that all have its entry for a key give that entry again.
        """
        entries, tails = self.compressed_states["indexer"], self.compression_tails["indexer"]
        length, size, width = self.get_seq_length(), tails.shape[1], entries.shape[2]
        rows = entries.new_zeros((len(entries), length, 2 * width + 1))
        for row, own, tail, start in zip(rows, entries, tails, self._padding.tolist(), strict=True):
            pools, rest = divmod(max(length - start, 0), size)
            row[start : length - rest, :width] = own[:pools].repeat_interleave(size, dim=0)
            row[length - rest :, :-1] = tail[:rest]
            row[start:, -1] = 1
        layer = self._become_stock()
        layer.lazy_initialization_indexer(rows)
        layer.indexer_keys = rows
        return layer


class NativeCompressedLayer(NativeIndexedLayer, DynamicSlidingWindowLayer):  # type: ignore[misc]
    """DeepSeek-V4's. It has the stock layer's methods, so native calls and calls of the modules can take turns."""

    _cached: int  # tokens, before the modules' current call

    def update(self, *args: Any, **kwargs: Any) -> Any:
        if self._padding.any():  # which these modules would have pooled too
            _refuse_modules("this cache from a batch with padding")
        self._cached = self.get_seq_length()
        return DynamicSlidingWindowLayer.update(self, *args, **kwargs)

    def store_compression_weights(
        self, name: str, kv: torch.Tensor, gate: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, int]:
        """The values and the gates of the entries to make, and the first one's position.

        Where entries overlap, the last finished one comes first. So the module adds the bias to its gates.
        """
        tail, size, length = self.compression_tails[name], self.compress_rate, self.get_seq_length()
        overlap = tail.shape[1] - size
        start, next_start = (tokens // size * size - overlap for tokens in (self._cached, length))  # of the tail
        rows = torch.cat([tail[:, : self._cached - start].to(kv), torch.cat([kv, gate], dim=-1)], dim=1)
        kept = rows[:, next_start - start :]
        self.compression_tails[name] = functional.pad(kept, (0, 0, 0, tail.shape[1] - kept.shape[1]))
        first = max(start, 0)
        kv, gate = rows[:, first - start : length // size * size - start].chunk(2, dim=-1)
        return kv, gate, first

    def update_overlap_state(self, *args: Any) -> tuple[None, None]:
        return None, None

    def update_compressor_states(self, name: str, compressed: torch.Tensor) -> torch.Tensor:
        """Returns all entries. One that was made again lacks its own overlap, and is dropped."""
        old, total = self._cached // self.compress_rate, self.get_seq_length() // self.compress_rate
        new = compressed[:, compressed.shape[1] - (total - old) :]
        self.compressed_states[name] = torch.cat([self.compressed_states[name][:, :old], new], dim=1)
        return self.compressed_states[name]


def stand_in(layer: Any, kind: type, keys: PagedSpec) -> type:
    """Gives an empty layer of that class the attributes of a stand-in, and returns the class that it must take."""
    _start(layer, kind)
    if kind.__name__ in OLD_COMPRESSED:
        return NativeCompressedLayer
    return NativePooledLayer if keys.is_latent else NativeIndexedLayer


def _start(layer: Any, kind: type) -> None:
    vars(layer).update(_stands_in_for=kind, compressed_states={}, compression_tails={})


def _refuse_modules(what: str) -> NoReturn:
    raise KTransformersError(
        f"native layers have filled {what}, and with transformers {transformers.__version__} this model's "
        "modules cannot go on from there. A call runs as modules if it has output_hidden_states, a hook, "
        "gradients, or a mask that is more than left padding. Start such a call with an empty cache, load the "
        f"model with fuse=False, or upgrade with: {_UPGRADE}"
    )
