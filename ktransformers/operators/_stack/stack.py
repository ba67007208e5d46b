"""Stands in for a decoder's `forward`, and decides for each call which layers run natively.

The stock `forward` still runs, for the embedding, the rotary angles and the final norm. But it runs on a shallow copy of
the decoder, in whose list of layers each native run takes the place of its first layer, and the others do nothing.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from transformers import Cache, PreTrainedModel

from ktransformers import compat
from ktransformers.errors import first_line, warn
from ktransformers.families import all_families
from ktransformers.kernels.cpu import native
from ktransformers.operators import _masks
from ktransformers.operators._stack import angles
from ktransformers.operators._stack.cache import is_native
from ktransformers.operators._stack.run import Batch, Run
from ktransformers.operators._watch import Watch, any_global_hook, any_hook, hooks_of

_WANTED = "_wanted_outputs"
_RECORDED = ("output_hidden_states", "output_attentions", "output_router_logits")
_NO_MASK = torch.empty(0, 0, 0, 0, device="cpu")  # stock code builds no mask of its own when it is given a 4D one
_TOLERANCE = 0.05  # of the comparison at load time. Rounding activations to 8 bits gives about 0.01.

Layer = Callable[..., torch.Tensor]


class DecoderStack:
    def __init__(self, decoder: Any, indices: Sequence[int], cpu: native.Cpu, half_cache: bool) -> None:
        self._decoder = decoder
        self._family = all_families()[decoder.config.model_type]
        self._cpu_settings = cpu.isa, cpu.threads
        self._half_cache = half_cache
        self._windows = {index: self._family.window(decoder.layers[index].self_attn) for index in indices}
        self._watches = {index: Watch(decoder.layers[index]) for index in indices}
        self._hooks = [hooks for watch in self._watches.values() for hooks in watch.hooks]
        self._layers = list(decoder.layers)
        self._ends = {name: Watch(decoder._modules[name]) for name in ("norm", "rotary_emb")}
        self._ends_changed = False
        self._unchanged = list(indices)
        self._runs = _Runs()
        self.__signature__ = inspect.signature(decoder.forward)

    def install(self, model: PreTrainedModel) -> None:
        self._drop_layers_that_disagree()
        self._decoder.forward = self
        if model is not self._decoder and model.base_model is self._decoder:
            model.register_forward_pre_hook(_pass_on_logits_to_keep, with_kwargs=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        decoder, wanted = self._decoder, kwargs.pop(_WANTED, 0)
        inputs = dict(zip(self.__signature__.parameters, args, strict=False)) | kwargs
        tokens: Any = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
        indices = self._native_layers(tokens, inputs)
        if not indices or (batch := _batch(tokens, inputs, indices[0])) is None:
            return type(decoder).forward(decoder, *args, **kwargs)

        if decoder._forward_hooks or self._has_other_ends():
            return self._forward_through(self._with_runs(self._layers, indices, batch), inputs)
        batch = replace(batch, wanted=wanted)
        if len(indices) < len(self._layers):
            return self._forward_through(self._with_runs(self._layers, indices, batch), inputs)
        # All is native. Python is a good part of a small model's token, so the ends take shortcuts too.
        run = partial(self._run(range(len(indices)), with_norm=True), batch)
        rotary = partial(angles.compute, decoder._modules["rotary_emb"])
        return self._forward_through([run], inputs | {"attention_mask": _NO_MASK}, norm=_skip, rotary_emb=rotary)

    def _has_other_ends(self) -> bool:
        """Whether the final norm or the rotary module is not simply the stock one."""
        modules = self._decoder._modules
        return self._ends_changed or any(
            modules[name] is not watch.module or any_hook(watch.hooks) for name, watch in self._ends.items()
        )

    def _native_layers(self, tokens: Any, inputs: dict[str, Any]) -> list[int]:
        decoder, config, cache = self._decoder, self._decoder.config, compat.cache_among(inputs)
        if (
            not isinstance(tokens, torch.Tensor)
            or tokens.ndim != 2 + tokens.is_floating_point()
            or any(inputs.get(name, getattr(config, name, False)) for name in _RECORDED)
            or not _masks.is_causal(config, inputs)
            or config.num_hidden_layers != len(self._layers)
            or (torch.is_grad_enabled() and self._may_need_gradients(tokens))
            or any_global_hook()
            or torch.compiler.is_compiling()
        ):
            return []
        # Looking for changes would slow each token, so it is done when a prompt starts.
        if tokens.shape[1] > 1 or not isinstance(cache, Cache) or not cache.get_seq_length():
            self._unchanged = [index for index, watch in self._watches.items() if not watch.is_changed()]
            self._ends_changed = any(
                watch.is_changed() or type(watch.module).__module__ != type(decoder).__module__
                for watch in self._ends.values()
            )
        if list(decoder._modules["layers"]._modules.values()) != self._layers:
            return []
        indices = self._unchanged
        if any_hook(self._hooks):
            indices = [index for index in indices if not any_hook(self._watches[index].hooks)]
        return (
            indices if cache is None or all(is_native(cache, index, self._windows[index]) for index in indices) else []
        )

    def _may_need_gradients(self, tokens: torch.Tensor) -> bool:
        """A hook may bring them in too."""
        return (
            tokens.requires_grad
            or any(parameter.requires_grad for parameter in self._decoder.parameters())
            or any(any_hook(hooks_of(module)) for module in self._decoder.modules() if module is not self._decoder)
        )

    def _with_runs(self, layers: Sequence[Layer], indices: Sequence[int], batch: Batch) -> list[Layer]:
        layers = list(layers)
        for _, group in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
            members = [index for _, index in group]
            span = range(members[0], members[-1] + 1)
            run = partial(
                self._run(span, with_norm=False), batch if span.stop == len(layers) else replace(batch, wanted=0)
            )
            layers[span.start : span.stop] = [run, *[_skip] * (len(span) - 1)]
        return layers

    def _run(self, span: range, with_norm: bool) -> Run:
        if (span, with_norm) not in self._runs:
            cpu = native.Cpu(*self._cpu_settings)
            self._runs[span, with_norm] = Run(self._decoder, span, self._family, cpu, self._half_cache, with_norm)
        return self._runs[span, with_norm]

    def _forward_through(self, layers: list[Layer], inputs: dict[str, Any], **others: Callable[..., Any]) -> Any:
        twin = object.__new__(type(self._decoder))
        vars(twin).update(vars(self._decoder), layers=layers, **others)
        return type(twin).forward(twin, **inputs)

    def _drop_layers_that_disagree(self) -> None:
        """Compares the two tiers on a few tokens, for the first layer of each kind."""
        problems: dict[object, str | None] = {}
        for index in list(self._watches):
            kind = (self._windows[index], *map(type, self._layers[index].modules()))
            if kind not in problems:
                problems[kind] = None if any_hook(self._watches[index].hooks) else self._disagreement(index)
                if problems[kind]:
                    warn(
                        f"decoder layer {index} and those like it will run as modules, which is slower: {problems[kind]}"
                    )
            if problems[kind]:
                del self._watches[index]
        self._unchanged = list(self._watches)
        self._runs.clear()

    @torch.no_grad()
    def _disagreement(self, index: int) -> str | None:
        shape = (1, 7, self._decoder.config.hidden_size)
        small = 0.01 * torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
        inputs = dict.fromkeys(_RECORDED, False) | {"inputs_embeds": small, "use_cache": False, "return_dict": False}
        alone: list[Layer] = [layer if place == index else _skip for place, layer in enumerate(self._layers)]
        try:
            expected = self._forward_through(alone, inputs)[0]
            actual = self._forward_through(self._with_runs(alone, [index], Batch(0, [0])), inputs)[0]
        except (ValueError, RuntimeError) as error:
            return first_line(error)
        # The median, because a router may tip either way. Weights that are not finite are reported when they are used.
        difference = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median()
        if difference > _TOLERANCE or (expected.isfinite().all() and not actual.isfinite().all()):
            return f"the native steps' result differs from theirs by {difference:.0%}."
        return None


class _Runs(dict[tuple[range, bool], Run]):
    def __deepcopy__(self, memo: dict[int, Any]) -> "_Runs":
        return _Runs()  # a copy of the model has its own norms and routers


def _skip(hidden: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    return hidden


def _batch(tokens: torch.Tensor, inputs: dict[str, Any], first_layer: int) -> Batch | None:
    """None for a mask that is more than causal with padding on the left."""
    cache = compat.cache_among(inputs)
    cached = 0 if cache is None else cache.get_seq_length(first_layer)
    padding = _masks.left_padding(inputs, len(tokens), cached + tokens.shape[1])
    return None if padding is None else Batch(cached, padding)


def _pass_on_logits_to_keep(model: PreTrainedModel, args: Any, kwargs: dict[str, Any]) -> Any:
    """So that the last layer can skip the tokens whose logits nobody wants."""
    wanted = kwargs.get("logits_to_keep")
    if type(wanted) is int and wanted > 0 and isinstance(vars(model.base_model).get("forward"), DecoderStack):
        return args, kwargs | {_WANTED: wanted}
    return None
