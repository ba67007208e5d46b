"""Our own attention kernels, for every shape."""

from ktransformers.kernels.gpu.attention import triton_prefill
from ktransformers.kernels.gpu.attention.base import Backend, Decoder, Shape
from ktransformers.kernels.gpu.attention.batch import PagedBatch
from ktransformers.kernels.gpu.attention.triton_decode import TritonDecoder


class TritonBackend(Backend):
    name = "triton"
    prefill = staticmethod(triton_prefill.prefill)

    def decoder(self, shape: Shape, batch: PagedBatch) -> Decoder:
        return TritonDecoder(shape, batch)
