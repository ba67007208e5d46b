"""From a safetensors checkpoint's names and layouts to the model's, by transformers' own conversion rules."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from ktransformers.errors import KTransformersError, first_line, warn
from ktransformers.loading.text_model import multimodal_class, multimodal_model
from ktransformers.module_keys import layer_index
from ktransformers.operators.experts import common_interface
from ktransformers.weights import views
from ktransformers.weights.safetensors_file import SafetensorsModel
from ktransformers.weights.sources import StoredModel
from ktransformers.weights.tensor import LazyTensor
from ktransformers.weights.types import type_of

TEXT_PREFIX = "language_model."  # of the text model in a multimodal checkpoint


_Inputs = dict[str, list[LazyTensor]]  # a converter's, by source pattern


class KeyMapping:
    """Where `from_pretrained` puts stored tensors in a model.

    A multimodal checkpoint follows the rules of its multimodal class, `whole`, of which the model is only a part.
    """

    def __init__(self, model: PreTrainedModel, whole: PreTrainedModel | None = None) -> None:
        self.model, self.state, self.whole = model, model.state_dict(), whole or model
        self._whole_state = whole.state_dict() if whole else self.state
        self._prefixes = _text_prefixes(whole, model) if whole else {"": ""}
        transforms = get_model_conversion_mapping(self.whole)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self.converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]

    def rename(self, name: str) -> tuple[str, str | None]:
        """The model's name for a stored tensor, and the pattern of the converter that it goes through, if any.

        The name is empty for a tensor of a multimodal model's other parts.
        """
        prefix, state = self.whole.base_model_prefix, self._whole_state
        target, pattern = rename_source_key(name, self._renamings, self.converters, prefix, state)
        if target not in state and name in state:
            target, pattern = name, None
        return self.in_model(target), pattern

    def in_model(self, name: str) -> str:
        """From a name in `whole`."""
        return _with_prefix(name, self._prefixes.items())

    def in_whole(self, name: str) -> str:
        return _with_prefix(name, ((ours, theirs) for theirs, ours in self._prefixes.items()))


def published_model(model: PreTrainedModel, stored: SafetensorsModel) -> PreTrainedModel | None:
    """The multimodal model whose names the checkpoint follows, or None if it follows the model's own."""
    whole = multimodal_model(model, published_type(stored))
    if whole is None:
        return None
    # Some tools save the text model alone, and leave the config as it was.
    mapping, in_layers = KeyMapping(model, whole), (name for name in stored.tensors if layer_index(name) is not None)
    return whole if any(mapping.rename(name)[0] in mapping.state for name in in_layers) else None


def published_type(stored: StoredModel) -> object:
    """The `model_type` that safetensors were published under."""
    if not isinstance(stored, SafetensorsModel):
        return None
    return stored.files[0].repository.read_json("config.json").get("model_type")


def published_keys(model: PreTrainedModel, stored: StoredModel) -> dict[str, str]:
    """For each module of a text model, its key in the multimodal class. Empty if there is no such class."""
    whole_class = multimodal_class(model.config, published_type(stored))
    if not (whole := whole_class and multimodal_model(model, whole_class.config_class.model_type)):
        return {}
    mapping = KeyMapping(model, whole)
    return {key: mapping.in_whole(f"{key}.").removesuffix(".") or key for key, _ in model.named_modules()}


def _with_prefix(name: str, replacements: Iterable[tuple[str, str]]) -> str:
    return next((new + name.removeprefix(old) for old, new in replacements if name.startswith(old)), "")


def _text_prefixes(whole: PreTrainedModel, model: PreTrainedModel) -> dict[str, str]:
    """The keys of the head and the decoder in the multimodal model, and their keys in the text model."""
    own_key, decoder = [each for each in model.named_modules() if isinstance(each[1], PreTrainedModel)][:2][-1]
    classes = {key: type(module) for key, module in whole.named_modules()}
    if (key := next((key for key, kind in classes.items() if kind is type(decoder)), None)) is None:
        return {}
    heads = [head for head in classes if head.endswith("lm_head") and key.startswith(head.removesuffix("lm_head"))]
    return {f"{head}.": "lm_head." for head in heads} | {f"{key}.": f"{own_key}." if own_key else ""}


def convert_names(stored: Mapping[str, LazyTensor], mapping: KeyMapping) -> tuple[dict[str, LazyTensor], list[str]]:
    """The tensors under the names of the model's state dict, and the stored names that have no place in it."""
    by_pattern = {pattern: converter for converter in mapping.converters for pattern in converter.source_patterns}
    model, state = mapping.model, mapping.state

    tensors: dict[str, LazyTensor] = {}
    unused = []
    collected: dict[str, _Inputs] = defaultdict(lambda: defaultdict(list))
    for name in sorted(stored, key=dot_natural_key):
        target, pattern = mapping.rename(name)
        if not target:
            continue
        if target not in state and len(stored[name].shape) == 3:
            # Quantized fused experts: a `weight` of [experts, outputs, inputs] below the name of their parameter.
            parameter, pattern = mapping.rename(name.removesuffix(".weight"))
            if parameter in state and (pattern is None or _only_orients(by_pattern[pattern])):
                experts = common_interface(model.get_submodule(parameter.rpartition(".")[0]))
                is_transposed = getattr(experts, "is_transposed", False)
                tensors[parameter] = views.transpose(stored[name]) if is_transposed else stored[name]
                continue
        if target not in state:
            unused.append(name)
        elif pattern is None:
            tensors[target] = stored[name]
        else:
            collected[target][pattern].append(stored[name])

    # Converters look up shapes in the model, which will hold operators by the time that they run.
    stock_model = cache(partial(_meta_copy, mapping.whole))
    expert_counts: Counter[str] = Counter()  # by module
    for target, inputs in collected.items():
        expert_counts |= Counter({target.rpartition(".")[0]: max(map(len, inputs.values()))})
    for target, inputs in collected.items():
        converter = by_pattern[next(iter(inputs))]
        _check_complete(converter, inputs, expert_counts[target.rpartition(".")[0]])
        if view := _as_view(converter, inputs, tuple(state[target].shape)):
            tensors[target] = view
        elif type(converter.operations[0]).__name__ == "ErnieFuseAndSplitTextVisionExperts":
            tensors |= _split_experts(converter, inputs, target)
        else:
            results = _computed(converter, inputs, mapping.in_whole(target), stock_model())
            tensors |= {mapping.in_model(name): result for name, result in results.items()}
    _warn_of_mixed_types([parts for inputs in collected.values() for parts in inputs.values()])
    return tensors, unused


def _meta_copy(model: PreTrainedModel) -> PreTrainedModel:
    with torch.device("meta"):
        return type(model)(model.config)


def _check_complete(converter: WeightConverter, inputs: _Inputs, expected: int) -> None:
    """Names a missing expert, which would otherwise show only as a wrong shape."""
    if all("*" in pattern for pattern in converter.source_patterns):
        for pattern in converter.source_patterns:
            names = [tensor.name for tensor in inputs.get(pattern, [])]
            numbers = [next(int(part) for part in reversed(name.split(".")) if part.isdigit()) for name in names]
            if missing := sorted(set(range(expected)) - set(numbers)):
                beside = next(iter(inputs.values()))[0].name
                raise KTransformersError(
                    f"a tensor is missing: {pattern.replace('*', str(missing[0])).lstrip('.')}, beside {beside}."
                )


def _warn_of_mixed_types(stacks: list[list[LazyTensor]]) -> None:
    odd = [(first, part) for first, *rest in stacks for part in rest if part.type != first.type]
    if odd:
        first, part = odd[0]
        warn(
            f"{part.name} is {part.type.name}, and {first.name} is {first.type.name}. Where a layer's experts differ "
            "in type, they are all held as F32."
        )


def _only_orients(converter: WeightConverter) -> bool:
    """Whether it just transposes each expert's matrix if that is stored the other way round."""
    first, *rest = converter.operations
    return not rest and isinstance(first, Transpose) and first.check_dims and {first.dim0, first.dim1} == {1, 2}


def _as_view(converter: WeightConverter, inputs: _Inputs, shape: tuple[int, ...]) -> LazyTensor | None:
    """Stacking, joining and transposing, which is what happens to experts, need no weight to be read."""
    groups = [inputs[pattern] for pattern in converter.source_patterns if pattern in inputs]
    for operation in converter.operations:
        kind, parts = type(operation).__name__, [part for group in groups for part in group]
        if kind == "MergeModulelist" and operation.dim == 0:
            groups = [[views.stack(group)] for group in groups]
        elif kind == "Concatenate" and 0 <= operation.dim < len(parts[0].shape) - 1:
            groups = [[views.Joined(parts, operation.dim)]]
        elif _only_orients(converter) and len(parts[0].shape) == 3:
            groups = [[part if part.shape == shape else views.transpose(part)] for part in parts]
        else:
            return None
    return groups[0][0] if len(groups) == 1 else None


def _split_experts(converter: WeightConverter, inputs: _Inputs, target: str) -> dict[str, LazyTensor]:
    """ERNIE-VL numbers its experts for text and for images in one row, and the model has a module for each half."""
    groups, patterns = [inputs[pattern] for pattern in converter.source_patterns], converter.target_patterns
    count = len(groups[0]) // len(patterns)
    return {
        target.replace(patterns[0], pattern): views.Joined(
            [views.stack(group[index * count : (index + 1) * count]) for group in groups], dim=1
        )
        for index, pattern in enumerate(patterns)
    }


def _computed(
    converter: WeightConverter, inputs: _Inputs, target: str, model: PreTrainedModel
) -> dict[str, LazyTensor]:
    """Runs the converter on meta tensors to learn the shapes, and again on real ones when a result is read."""
    source = next(iter(inputs.values()))[0].name

    def run(load: Callable[[LazyTensor], torch.Tensor]) -> dict[str, torch.Tensor]:
        instance = copy.deepcopy(converter)
        for pattern, parts in inputs.items():
            for part in parts:
                instance.add_tensor(target, part.name, pattern, partial(load, part))
        results = instance.convert(target, model=model, config=model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}

    def compute(name: str) -> torch.Tensor:
        return run(lambda part: part.to_torch(part.type.dtype or torch.float32))[name]

    try:
        shapes = run(lambda part: torch.empty(part.shape, dtype=part.type.dtype, device="meta"))
    except (RuntimeError, ValueError, KeyError) as error:
        raise KTransformersError(
            f"{source} cannot be converted to the model's {target}: {first_line(error)}"
        ) from error
    return {
        name: views.Computed(source, type_of(result.dtype), tuple(result.shape), partial(compute, name))
        for name, result in shapes.items()
    }
