"""Builds the native runs of a decoder, on the CPU or a GPU, and keeps them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ktransformers.families import all_families
from ktransformers.families.cache_range import fits_fp16
from ktransformers.families.layers import Composer
from ktransformers.kernels.cpu import native
from ktransformers.kernels.devices import CPU
from ktransformers.runtime.cpu import CpuProgram, Run
from ktransformers.runtime.gpu_resources import GpuResources

if TYPE_CHECKING:
    from ktransformers.runtime.gpu.program import GpuProgram
    from ktransformers.runtime.gpu.run import GpuRun, Stage


class Runs:
    def __init__(
        self,
        decoder: Any,
        devices: Mapping[int, torch.device],
        cpu: native.Cpu,
        half_cache: bool,
        gpus: Mapping[torch.device, GpuResources],
    ) -> None:
        self._decoder, self._devices, self._gpus = decoder, devices, gpus
        self._cpu, self._family = cpu, all_families()[decoder.config.model_type]
        on_cpu = [index for index, device in devices.items() if device == CPU]
        self._in_fp16 = {i for i in on_cpu if half_cache and fits_fp16(decoder.layers[i], self._family.norm_offset)}
        self._pairs = len(decoder.rotary_emb.inv_freq)
        self._stages: dict[torch.device, Stage] = {}
        self._built: dict[tuple[range, bool], Run | GpuRun] = {}

    def get(self, span: range, with_norm: bool) -> "Run | GpuRun":
        if (span, with_norm) not in self._built:
            build = self._on_cpu if self._devices[span[0]] == CPU else self._on_gpu
            self._built[span, with_norm] = build(span, with_norm)
        return self._built[span, with_norm]

    def clear(self) -> None:
        self._built.clear()

    def _on_cpu(self, span: range, with_norm: bool) -> Run:
        cache_dtypes = [np.float16 if index in self._in_fp16 else np.float32 for index in span]
        program = CpuProgram(self._decoder.config.hidden_size, cache_dtypes)
        self._compose(program, span, with_norm)
        return Run(program, span, self._cpu)

    def _on_gpu(self, span: range, with_norm: bool) -> "GpuRun":
        from ktransformers.runtime.gpu.run import GpuRun, Stage

        if (device := self._devices[span[0]]) not in self._stages:
            layers = [range(index, index + 1) for index, other in self._devices.items() if other == device]
            self._stages[device] = Stage(self._gpus[device], [self._gpu_program(layer, False) for layer in layers])
        return GpuRun(self._stages[device], self._gpu_program(span, with_norm), span, self._pairs)

    def _gpu_program(self, span: range, with_norm: bool) -> "GpuProgram":
        from ktransformers.runtime.gpu.program import GpuProgram

        resources = self._gpus[self._devices[span[0]]]
        program = GpuProgram(resources.gpu, self._decoder.config.hidden_size, span[0], resources.setup.deferred_experts)
        self._compose(program, span, with_norm)
        return program

    def _compose(self, program: "CpuProgram | GpuProgram", span: range, with_norm: bool) -> None:
        Composer(program, self._family, 2 * self._pairs).layers(self._decoder, span, with_norm)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_built": {}}  # a copy of the model has its own norms and routers
