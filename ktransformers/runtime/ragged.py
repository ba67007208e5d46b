"""A forward pass over sequences of any lengths, each with its own pages and cache.

The stock `forward` runs on shallow copies of the model and its decoder, as one row that holds all the tokens. Native
runs take that as it is. In other layers only attention goes a sequence at a time, so linears and experts stay batched.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel
from transformers.masking_utils import (
    ALL_MASK_ATTENTION_FUNCTIONS,
    causal_mask_function,
    sliding_window_causal_mask_function,
)

from ktransformers.compat import CACHE_KEYWORD
from ktransformers.families import all_families
from ktransformers.kernels.gpu.attention import BLOCK_SIZE
from ktransformers.operators.attention import KDeepseekV2Attention
from ktransformers.runtime import masks, rope
from ktransformers.runtime.cpu import Run
from ktransformers.runtime.kv_cache.gpu_pages import GpuPages, PagePool
from ktransformers.runtime.kv_cache.manager import CpuPages, Feed, Pages
from ktransformers.runtime.model_runner import DecoderStack, twin_of
from ktransformers.runtime.watch import is_stock


class SerialModel:
    """Any model, a sequence at a time and without pages."""

    is_batched = False
    paged_layers: frozenset[int] = frozenset()
    token_bytes = 0  # of the pages in RAM
    gpu_tokens: int | None = None  # that the GPUs' pages have room for

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._keyword = cache_keyword(model) or CACHE_KEYWORD
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        self._dynamic_rotaries = list(filter(rope.is_dynamic, model.modules()))

    def open_pages(self, count: int) -> list[Pages]:
        """Replaces any earlier ones."""
        return []

    def forward(self, feeds: Sequence[Feed]) -> tuple[torch.Tensor, list[Any]]:
        """The logits after each feed, and its cache, which the model makes if there was none."""
        [feed] = feeds
        self._reset_modules()
        ids = torch.tensor([feed.tokens], device=self._model.device)
        inputs = {self._keyword: feed.cache}
        if self._takes_positions:  # as `generate` does. Left to themselves, some models start from 0 on each call.
            inputs["position_ids"] = torch.arange(feed.cached, feed.cached + ids.shape[1], device=ids.device)[None]
        output = self._model(ids, use_cache=True, logits_to_keep=1, return_dict=True, **inputs)
        return output.logits[:, -1], [output.get(self._keyword)]

    def _reset_modules(self) -> None:
        for rotary in self._dynamic_rotaries:
            rope.reset_dynamic(rotary)


class RaggedModel(SerialModel):
    """It keeps to the modules and hooks that the model has now."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        decoder = model.base_model
        stack = vars(decoder).get("forward")
        runs = stack.current_runs() if stack else []
        self.is_batched = rope.fixed_length(model.config) == math.inf
        self.paged_layers = frozenset(index for run in runs for index in run.indices)
        on_cpu = [run for run in runs if isinstance(run, Run)]
        self._layouts = {
            index: layout for run in on_cpu for index, layout in zip(run.indices, run.layouts, strict=True)
        }
        self._pools = {run.stage.pool for run in runs if not isinstance(run, Run)}
        self.token_bytes = sum(row.token_bytes for row in self._layouts.values())
        self.gpu_tokens = min((pool.size * BLOCK_SIZE for pool in self._pools), default=None)
        self._pages: dict[PagePool | None, Any] = {}
        self._feeds: Sequence[Feed] = ()
        self._device = model.device

        starts, count = {run.indices.start: run for run in runs}, decoder.config.num_hidden_layers
        layers: list[Callable[..., torch.Tensor]] = []
        for index, layer in enumerate(decoder.layers[:count]):
            if index in starts:
                layers.append(partial(self._native, starts[index], starts[index].indices.stop == count))
            elif index not in self.paged_layers:
                layers.append(partial(self._modules, self._apart(layer, index, decoder), index == count - 1))
        twin = twin_of(decoder, layers=layers)
        vars(twin).pop("forward", None)
        if len(self.paged_layers) == count and is_stock(decoder.rotary_emb, decoder):
            vars(twin)["rotary_emb"] = partial(rope.compute, decoder.rotary_emb)
        self._model = twin_of(model, **{model.base_model_prefix: twin})

    def open_pages(self, count: int) -> list[Pages]:
        self._pages.clear()
        self._pages[None] = CpuPages(self._layouts, count)
        self._pages |= {pool: GpuPages(pool, count) for pool in self._pools}
        return list(self._pages.values())

    def forward(self, feeds: Sequence[Feed]) -> tuple[torch.Tensor, list[Any]]:
        ids = np.concatenate([feed.tokens for feed in feeds], dtype=np.int64)
        positions = np.concatenate([np.arange(feed.cached, feed.cached + len(feed.tokens)) for feed in feeds])
        self._reset_modules()
        self._feeds = feeds
        try:
            output = self._model(
                input_ids=torch.from_numpy(ids[None]).to(self._device),
                position_ids=torch.from_numpy(positions[None]).to(self._device),
                attention_mask=masks.NO_MASK,
                use_cache=False,
                return_dict=True,
            )
        finally:
            self._feeds = ()
        return output.logits[0], [feed.cache for feed in feeds]

    def _native(self, run: Any, is_last: bool, hidden: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        pages = self._pages[None if isinstance(run, Run) else run.stage.pool]
        return run.ragged(self._feeds, pages, hidden, kwargs["position_embeddings"], is_last)

    def _modules(self, layer: Callable[..., Any], is_last: bool, hidden: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        hidden = layer(hidden, **kwargs)
        return torch.stack([hidden[:, end - 1] for end in self._ends()], dim=1) if is_last else hidden

    def _apart(self, layer: Any, index: int, decoder: Any) -> Callable[..., Any]:
        """The layer, with its attention taking the sequences in turn; or all of it, if it is a user's own."""
        name = "self_attn" if hasattr(layer, "self_attn") else "linear_attn"
        attention = getattr(layer, name, None)
        window = None  # for those that take no mask, or make their own
        if name == "self_attn" and type(attention) is not KDeepseekV2Attention:
            window = all_families()[decoder.config.model_type].window(attention)
        mask = partial(_mask, decoder.config._attn_implementation, index, window)
        if not is_stock(layer, decoder):
            return partial(self._in_turn, layer, mask)
        return twin_of(layer, **{name: partial(self._in_turn, attention, mask)})

    def _in_turn(self, module: Any, mask: Callable[..., Any], hidden_states: torch.Tensor, **kwargs: Any) -> Any:
        outputs = []
        for feed, end in zip(self._feeds, self._ends(), strict=True):
            own = partial(torch.narrow, dim=1, start=end - len(feed.tokens), length=len(feed.tokens))
            arguments = kwargs | {CACHE_KEYWORD: feed.cache, "attention_mask": mask(feed, hidden_states)}
            arguments |= {"use_cache": True} if "use_cache" in kwargs else {}
            arguments |= {"cache_params": feed.cache} if "cache_params" in kwargs else {}  # older linear attention
            for name in ("position_embeddings", "position_ids"):
                if name in kwargs:
                    arguments[name] = tree_map_only(torch.Tensor, own, kwargs[name])
            outputs.append(module(hidden_states=own(hidden_states), **arguments))
        if isinstance(outputs[0], tuple):  # with the attention's weights
            return torch.cat([output[0] for output in outputs], dim=1), None
        return torch.cat(outputs, dim=1)

    def _ends(self) -> list[int]:
        return list(accumulate(len(feed.tokens) for feed in self._feeds))


def cache_keyword(model: PreTrainedModel) -> str | None:
    """Under which the model takes and returns what it keeps of a sequence."""
    parameters = inspect.signature(type(model).forward).parameters
    return next(
        (name for name in ("cache_params", CACHE_KEYWORD, "past_key_values", "state") if name in parameters), None
    )


def ragged_model(model: PreTrainedModel) -> SerialModel:
    """Only in the families that we know is attention the one place where tokens meet."""
    decoder = model.base_model
    is_known = (
        decoder.config.model_type in all_families()
        and decoder is not model
        and type(decoder).__module__.startswith("transformers.")
        and vars(model).get("forward") is vars(model).get("_guarded_forward")  # nobody has replaced it
        and isinstance(vars(decoder).get("forward"), DecoderStack | None)
        and masks.is_causal(decoder.config, {})
    )
    return RaggedModel(model) if is_known else SerialModel(model)


def _mask(implementation: str, layer: int, window: int | None, feed: Feed, hidden: torch.Tensor) -> Any:
    if window is None:
        return None
    keys, first_key = feed.cache.get_mask_sizes(len(feed.tokens), layer)
    return ALL_MASK_ATTENTION_FUNCTIONS[implementation](
        batch_size=1,
        q_length=len(feed.tokens),
        kv_length=keys,
        q_offset=feed.cached,
        kv_offset=first_key,
        mask_function=sliding_window_causal_mask_function(window) if window else causal_mask_function,
        local_size=window or None,
        dtype=hidden.dtype,
        device=hidden.device,
    )
