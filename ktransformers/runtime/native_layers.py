"""The decoder layers that can run natively: which of them still can, and the programs that run them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any

import torch

from ktransformers.kernels.cpu import native
from ktransformers.kernels.devices import CPU
from ktransformers.runtime import masks
from ktransformers.runtime.cpu_program import CpuProgram
from ktransformers.runtime.gpu_resources import GpuResources
from ktransformers.runtime.kv_cache.blocks import BlockPool
from ktransformers.runtime.kv_cache.spec import CacheSpec, Group
from ktransformers.runtime.kv_cache.states import LayerStates
from ktransformers.runtime.program import Executor, LayerComposer, Program
from ktransformers.runtime.watch import Watch, any_global_hook, hook_count, is_stock

if TYPE_CHECKING:
    from ktransformers.runtime.gpu.executor import GpuStage
    from ktransformers.runtime.gpu.program import GpuProgram

RECORDED_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")  # only modules give these
# Stock code reads these from the config.
_READ_ON_EACH_CALL = ("num_hidden_layers", "sliding_window", "clip_qkv", "rope_interleave", "top_k_experts")


@dataclass(frozen=True)
class Survey:
    """The parts of the decoder that are as they were loaded."""

    specs: dict[int, CacheSpec] = field(default_factory=dict)  # of those layers, in order
    spans: list[range] = field(default_factory=list)  # of neighbours among them on one device
    has_stock_ends: bool = False  # the rotary module and the decoder's end, and nobody looks at the decoder's output
    hook_count: int | None = None  # when it was made; None if it is to be made again at once


class NativeLayers:
    def __init__(
        self,
        decoder: Any,
        family: LayerComposer,
        specs: Mapping[int, CacheSpec],
        cpu: native.Cpu,
        gpus: Mapping[torch.device, GpuResources],
        has_native_collapse: bool,
    ) -> None:
        """`specs` are those that the plan gives the native layers."""
        self.decoder, self.family, self.cpu, self._gpus = decoder, family, cpu, gpus
        self.devices = {index: spec.device for index, spec in specs.items()}
        self.specs = {index: self._widened(index, spec) for index, spec in specs.items()}
        self.layers = list(decoder.layers)
        self.units = units_of(family, self.layers)
        self.width = hidden_width(family, decoder.config)
        self.end_names = [name for name in (family.collapse, family.final_norm) if name]
        self.can_take_end = has_native_collapse or not family.collapse
        if family.final_norm:  # a user's own may have no parameters
            norm_devices = {each.device for each in decoder._modules[family.final_norm].parameters()}
            self.can_take_end &= norm_devices == {self.devices.get(len(self.layers) - 1)}
        self.watches = {index: Watch(decoder.layers[index]) for index in specs}
        self._ends = {
            name: Watch(end) for name, end in decoder.named_children() if name in (*self.end_names, family.rotary)
        }
        self._settings = self._current_settings()
        self._stages: dict[torch.device, GpuStage] = {}
        self.executors: dict[tuple[range, bool], Executor] = {}

    def survey(self) -> Survey:
        decoder, config = self.decoder, self.decoder.config
        if (
            self._current_settings() != self._settings
            or list(decoder.layers) != self.layers
            or any(getattr(config, name, False) for name in RECORDED_OUTPUTS)
            or not masks.is_causal(config, {})
            or any_global_hook()
        ):
            return Survey()
        unchanged = {index for index, watch in self.watches.items() if watch.is_as_it_was()}
        specs = {index: self.specs[index] for unit in self.units if unchanged.issuperset(unit) for index in unit}
        has_stock_ends = self.has_stock_ends()
        is_settled = has_stock_ends and len(specs) == len(self.watches)  # removing a hook leaves no trace
        return Survey(specs, self._spans(specs), has_stock_ends, hook_count() if is_settled else None)

    def has_stock_ends(self) -> bool:
        decoder = self.decoder
        return not decoder._forward_hooks and all(
            decoder._modules[name] is watch.module and is_stock(watch.module, decoder) and watch.is_as_it_was()
            for name, watch in self._ends.items()
        )

    def executor(self, span: range, with_end: bool = False) -> Executor:
        """What runs those layers, and then perhaps the decoder's end: its collapse and its final norm."""
        if (span, with_end) not in self.executors:
            build = self._on_cpu if self.devices[span[0]] == CPU else self._on_gpu
            self.executors[span, with_end] = build(span, with_end)
        return self.executors[span, with_end]

    def states(self, span: range) -> LayerStates:
        return {index: self.specs[index].states for index in span if self.specs[index].states}

    def gpu_pools(self) -> dict[Group, BlockPool]:
        gpus = {self.devices[index] for index in self.watches} - {CPU}
        return {group: pool for device in gpus for group, pool in self._stage(device).pools.items()}

    def gpu_cache_tokens(self, device: torch.device) -> int:
        """What its blocks have room for, as planned or as they have grown since."""
        full = self.gpu_pools().get((device, 0))
        return full.num_blocks * full.block_size if full else self._gpus[device].setup.cache_tokens

    def _widened(self, index: int, spec: CacheSpec) -> CacheSpec:
        """The plan has read no weights, so it could not know whether they keep the cache within fp16's range."""
        is_half = any(each.dtype == torch.float16 for each in spec.paged)
        if is_half and not self.family.fits_fp16(self.decoder.layers[index]):
            return spec.to(CPU, torch.float32)
        return spec

    def _spans(self, indices: Iterable[int]) -> list[range]:
        groups = groupby(enumerate(indices), lambda pair: (pair[1] - pair[0], self.devices[pair[1]]))
        return [range(members[0][1], members[-1][1] + 1) for members in (list(group) for _, group in groups)]

    def _current_settings(self) -> list[Any]:
        return [getattr(self.decoder.config, name, None) for name in _READ_ON_EACH_CALL]

    def _on_cpu(self, span: range, with_end: bool) -> Executor:
        program = CpuProgram(self.cpu, self.width, {i: self.specs[i] for i in span})
        self._compose(program, span, with_end)
        return program

    def _on_gpu(self, span: range, with_end: bool) -> Executor:
        from ktransformers.runtime.gpu.executor import GpuExecutor

        return GpuExecutor(self._stage(self.devices[span[0]]), self._gpu_program(span, with_end))

    def _stage(self, device: torch.device) -> "GpuStage":
        from ktransformers.runtime.gpu.executor import GpuStage

        if device not in self._stages:
            layers = [unit for unit in self.units if self.devices.get(unit.start) == device]
            self._stages[device] = GpuStage(self._gpus[device], [self._gpu_program(each, False) for each in layers])
        return self._stages[device]

    def _gpu_program(self, span: range, with_end: bool) -> "GpuProgram":
        from ktransformers.runtime.gpu.program import GpuProgram

        resources = self._gpus[self.devices[span[0]]]
        program = GpuProgram(resources, self.width, {i: self.specs[i] for i in span})
        self._compose(program, span, with_end)
        return program

    def _compose(self, program: Program, span: range, with_end: bool) -> None:
        result = self.family.compose(program, self.decoder, span, with_end)
        if with_end and self.family.collapse:
            program.set_output(result)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"executors": {}}  # a copy of the model has its own norms and routers


def hidden_width(family: LayerComposer, config: Any) -> int:
    """Of all residual streams together."""
    return config.hidden_size * family.stream_count(config)


def units_of(family: LayerComposer, layers: Sequence[Any]) -> list[range]:
    """Each is a layer, and those after it that reuse its selection. No selection enters or leaves a program."""
    starts = [index for index, layer in enumerate(layers) if not index or not family.reuses_selection(layer)]
    return [range(start, stop) for start, stop in pairwise([*starts, len(layers)])]
