"""Stands in for a decoder's `forward`, and decides for each call which layers run natively.

The stock `forward` still runs, but on a shallow copy of the decoder. In its list of layers, each native run takes the
place of its first layer, and the others do nothing.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any

import torch
from transformers import Cache, PreTrainedModel

from ktransformers import compat
from ktransformers.errors import KTransformersError, first_line, warn
from ktransformers.families import all_families
from ktransformers.kernels.devices import compute_dtype
from ktransformers.runtime import masks, rope
from ktransformers.runtime.cpu import Batch, Run
from ktransformers.runtime.kv_cache.adapter import LazyLayer, is_native
from ktransformers.runtime.runs import Runs
from ktransformers.runtime.watch import Watch, any_global_hook, any_hook, hook_count, hooks_of, is_stock

if TYPE_CHECKING:
    from ktransformers.runtime.gpu.run import GpuRun

_WANTED = "_wanted_outputs"
_RECORDED = ("output_hidden_states", "output_attentions", "output_router_logits")
_READ_ON_EACH_CALL = ("num_hidden_layers", "sliding_window", "clip_qkv", "rope_interleave")  # by stock code
_TOLERANCE = 0.05  # of the comparison at load time. Rounding activations to 8 bits gives about 0.01.

Layer = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class _Survey:
    """What of the decoder is as it was loaded."""

    windows: dict[int, int]  # of those layers, in order
    has_stock_ends: bool  # the rotary module and the final norm, and nobody looks at the decoder's output
    hook_count: int | None  # when it was made; None if it is to be made again at once


class DecoderStack:
    def __init__(self, decoder: Any, devices: Mapping[int, torch.device], runs: Runs) -> None:
        """`devices` are those of the layers that can run natively."""
        self._decoder = decoder
        self._devices = devices
        self._runs = runs
        self._norm_device = decoder.norm.weight.device
        self._layers = list(decoder.layers)
        self._settings = self._current_settings()
        self._watches = {index: Watch(decoder.layers[index]) for index in devices}
        self._ends = {name: Watch(decoder._modules[name]) for name in ("norm", "rotary_emb")}
        family = all_families()[decoder.config.model_type]
        self._windows = {index: family.window(decoder.layers[index].self_attn) for index in devices}
        self._all_spans = self._spans(list(devices))
        self._survey = _Survey({}, False, None)
        self.__signature__ = inspect.signature(decoder.forward)

    def install(self, model: PreTrainedModel, input_device: torch.device) -> None:
        self._drop_layers_that_disagree(input_device)
        self._decoder.forward = self
        if model is not self._decoder and model.base_model is self._decoder:
            model.register_forward_pre_hook(_pass_on_logits_to_keep, with_kwargs=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        decoder, wanted = self._decoder, kwargs.pop(_WANTED, 0)
        inputs = dict(zip(self.__signature__.parameters, args, strict=False)) | kwargs if args else kwargs
        tokens: Any = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
        survey = self._survey_for(tokens, inputs)
        if survey is None or (batch := _batch(tokens, inputs, next(iter(survey.windows)), wanted)) is None:
            return type(decoder).forward(decoder, *args, **kwargs)

        if not survey.has_stock_ends:
            batch = replace(batch, wanted=0)
        if not survey.has_stock_ends or len(survey.windows) < len(self._layers):
            return self._forward_through(self._with_runs(self._layers, list(survey.windows), batch), inputs)
        # All is native. Python is a good part of a small model's token, so the ends take shortcuts too.
        *spans, last = self._all_spans
        with_norm = self._devices[last[-1]] == self._norm_device
        runs = [partial(self._runs.get(span, False), replace(batch, wanted=0)) for span in spans]
        runs.append(partial(self._runs.get(last, with_norm), batch))
        ends = {"rotary_emb": partial(rope.compute, decoder._modules["rotary_emb"])} | (
            {"norm": _skip} if with_norm else {}
        )
        return self._forward_through(runs, inputs | {"attention_mask": masks.NO_MASK}, **ends)

    def current_runs(self) -> "list[Run | GpuRun]":
        """For the layers that can run natively as the model is now, without the final norm."""
        return [self._runs.get(span, False) for span in self._spans(list(self._make_survey().windows))]

    def _survey_for(self, tokens: Any, inputs: dict[str, Any]) -> _Survey | None:
        """None if no layer of this call can run natively."""
        cache = compat.cache_among(inputs)
        if (
            not isinstance(tokens, torch.Tensor)
            or tokens.ndim != 2 + tokens.is_floating_point()
            or any(map(inputs.get, _RECORDED))
            or inputs.get("is_causal") is False
            or (cache is not None and not isinstance(cache, Cache))
            or (torch.is_grad_enabled() and self._may_need_gradients(tokens, cache))
            or torch.compiler.is_compiling()
        ):
            return None
        # A survey would slow each token. So it is made when a prompt starts, and when any hook has been added.
        survey = self._survey
        if survey.hook_count != hook_count() or tokens.shape[1] > 1 or cache is None or not cache.get_seq_length():
            survey = self._survey = self._make_survey()
        return survey if survey.windows and (cache is None or is_native(cache, survey.windows)) else None

    def _make_survey(self) -> _Survey:
        decoder, config = self._decoder, self._decoder.config
        if (
            self._current_settings() != self._settings
            or list(decoder.layers) != self._layers
            or any(getattr(config, name, False) for name in _RECORDED)
            or not masks.is_causal(config, {})
            or any_global_hook()
        ):
            return _Survey({}, False, None)
        watches = self._watches.items()
        windows = {index: self._windows[index] for index, watch in watches if watch.is_as_it_was()}
        has_stock_ends = not decoder._forward_hooks and all(
            decoder._modules[name] is watch.module and is_stock(watch.module, decoder) and watch.is_as_it_was()
            for name, watch in self._ends.items()
        )
        is_settled = has_stock_ends and len(windows) == len(watches)  # removing a hook leaves no trace
        return _Survey(windows, has_stock_ends, hook_count() if is_settled else None)

    def _current_settings(self) -> list[Any]:
        return [getattr(self._decoder.config, name, None) for name in _READ_ON_EACH_CALL]

    def _may_need_gradients(self, tokens: torch.Tensor, cache: Any) -> bool:
        """A hook may bring them in too."""
        layers = [layer for layer in getattr(cache, "layers", ()) if not isinstance(layer, LazyLayer)]
        cached = (getattr(layer, name, None) for layer in layers for name in ("keys", "values"))
        tensors = chain([tokens], self._decoder.parameters(), cached)
        return any(tensor is not None and tensor.requires_grad for tensor in tensors) or any(
            any_hook(hooks_of(module)) for module in self._decoder.modules() if module is not self._decoder
        )

    def _with_runs(self, layers: Sequence[Layer], indices: Sequence[int], batch: Batch) -> list[Layer]:
        layers = list(layers)
        for span in self._spans(indices):
            run = partial(self._runs.get(span, False), batch if span.stop == len(layers) else replace(batch, wanted=0))
            layers[span.start : span.stop] = [run, *[_skip] * (len(span) - 1)]
        return layers

    def _spans(self, indices: Sequence[int]) -> list[range]:
        """Of neighbours on one device."""
        groups = groupby(enumerate(indices), lambda pair: (pair[1] - pair[0], self._devices[pair[1]]))
        return [range(members[0][1], members[-1][1] + 1) for members in (list(group) for _, group in groups)]

    def _forward_through(self, layers: Sequence[Layer], inputs: dict[str, Any], **others: Callable[..., Any]) -> Any:
        twin = twin_of(self._decoder, layers=layers, **others)
        return type(twin).forward(twin, **inputs)

    def _drop_layers_that_disagree(self, device: torch.device) -> None:
        """Compares the two tiers on a few tokens, for the first layer of each kind."""
        problems: dict[object, str | None] = {}
        for index in list(self._watches):
            kind = (self._devices[index], self._windows[index], *map(type, self._layers[index].modules()))
            if kind not in problems:
                problems[kind] = None if any_hook(self._watches[index].hooks) else self._disagreement(index, device)
                if problems[kind]:
                    warn(f"decoder layer {index} and those like it will run as modules: {problems[kind]}")
            if problems[kind]:
                del self._watches[index]
        self._runs.clear()

    @torch.no_grad()
    def _disagreement(self, index: int, device: torch.device) -> str | None:
        shape = (1, 7, self._decoder.config.hidden_size)
        small = 0.01 * torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
        small = small.to(device, compute_dtype(device))
        inputs = dict.fromkeys(_RECORDED, False) | {"inputs_embeds": small, "use_cache": False, "return_dict": False}
        alone: list[Layer] = [layer if place == index else _skip for place, layer in enumerate(self._layers)]
        try:
            expected = self._forward_through(alone, inputs)[0].float()
            actual = self._forward_through(self._with_runs(alone, [index], Batch(0, [0])), inputs)[0]
        except KTransformersError:
            raise
        except Exception as error:  # a GPU's compiler and driver raise all kinds
            return first_line(error)
        # The median, because a router may tip either way. Weights that are not finite are reported when they are used.
        difference = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median()
        if difference > _TOLERANCE or (expected.isfinite().all() and not actual.isfinite().all()):
            return f"the native steps' result differs from theirs by {difference:.0%}."
        return None


def twin_of(module: torch.nn.Module, **replacements: Any) -> Any:
    """It shares the module's hooks, and all children but those."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **replacements)
    vars(twin).pop("_call_impl", None)  # the cache guard, which would call the original
    if vars(twin).get("forward") is vars(twin).get("_guarded_forward"):
        vars(twin).pop("forward", None)
    return twin


def _skip(hidden: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    return hidden


def _batch(tokens: torch.Tensor, inputs: dict[str, Any], first_layer: int, wanted: int) -> Batch | None:
    """None for a mask that is more than causal with padding on the left."""
    cache = compat.cache_among(inputs)
    cached = 0 if cache is None else int(cache.get_seq_length(first_layer))
    padding = masks.left_padding(inputs, len(tokens), cached + tokens.shape[1])
    return None if padding is None else Batch(cached, padding, wanted)


def _pass_on_logits_to_keep(model: PreTrainedModel, args: Any, kwargs: dict[str, Any]) -> Any:
    """So that the last layer can skip the tokens whose logits nobody wants."""
    wanted = kwargs.get("logits_to_keep")
    if type(wanted) is int and wanted > 0 and isinstance(vars(model.base_model).get("forward"), DecoderStack):
        return args, kwargs | {_WANTED: wanted}
    return None
