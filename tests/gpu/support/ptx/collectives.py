"""The instructions that a warp or a program executes together."""

import numpy as np

from tests.gpu.support.ptx.arithmetic import INTEGER_FUNCTIONS
from tests.gpu.support.ptx.decoding import decodes
from tests.gpu.support.ptx.fault import Fault
from tests.gpu.support.ptx.registers import from_bf16, reader, writer

WARP = 32


def require_whole_warps(mask):
    if mask is not None and np.ptp(mask.reshape(-1, min(WARP, mask.shape[1])).view(np.uint8), axis=1).any():
        raise Fault("only a part of a warp executes this")


def _require_all_members(members):
    if (members != 0xFFFFFFFF).any():
        raise Fault("unknown member mask: only whole warps are implemented")


@decodes("(?:bar|barrier).sync(?:.aligned)?")
def barrier(number):
    def run(programs, mask):
        if mask is not None:
            raise Fault("divergent barrier: not all of a program's threads reach it")
        programs.shared.synchronize(programs.slots)
        programs.memory.ordering.synchronize(programs.ids)

    return run


@decodes("bar.warp.sync")
def warp_barrier(members):
    return lambda programs, mask: require_whole_warps(mask)


@decodes("shfl.sync.(?P<mode>up|down|bfly|idx).b32")
def shuffle(target, *sources, mode):
    write, reads = writer(target, "b32"), [reader(source, "b32") for source in sources]

    def run(programs, mask):
        values, b, c, members = (read(programs) for read in reads)
        require_whole_warps(mask)
        _require_all_members(members)
        thread = programs.registers["%tid.x"].astype(int)
        lane, b, segment = thread % WARP, b & 31, c >> 8 & 31
        limit = lane & segment | c & 31 & ~segment
        if mode == "up":
            source = np.where(lane - b >= limit, lane - b, lane)
        else:
            source = lane + b if mode == "down" else lane ^ b if mode == "bfly" else lane & segment | b & ~segment
            source = np.where(source <= limit, source, lane)
        write(programs, np.take_along_axis(programs.full(values), thread - lane + source, 1), mask)

    return run


@decodes("redux.sync.(?P<name>add|min|max).(?P<type>[su]32)")
@decodes("redux.sync.(?P<name>and|or|xor).(?P<type>b32)")
def reduce(target, source, members, name, type):
    write, read, read_members = writer(target, type), reader(source, type), reader(members, "b32")

    def run(programs, mask):
        require_whole_warps(mask)
        _require_all_members(read_members(programs))
        values = programs.full(read(programs)).reshape(-1, WARP)
        results = INTEGER_FUNCTIONS[name].reduce(values, 1, values.dtype)
        write(programs, results.repeat(WARP).reshape(programs.shape), mask)

    return run


_ELEMENTS = {
    "bf16": lambda words: from_bf16(words.view(np.uint16)),
    "f16": lambda words: words.view(np.float16).astype(np.float32),
    "tf32": lambda words: (words & 0xFFFFE000).view(np.float32),
}


@decodes("mma.sync.aligned.m16n8k(?:8|16).row.col.f32.(?P<type>bf16|f16).(?P=type).f32")
@decodes("mma.sync.aligned.m16n8k(?:4|8).row.col.f32.(?P<type>tf32).tf32.f32")
def multiply_matrices(d, a, b, c, type):
    """D = A @ B + C. A warp's register is a tile of 8 rows, of which each is spread over 4 threads.

    A's tiles go down and then across. B's are transposed. C and D have two registers for each of their two tiles.
    """
    writes, elements = [writer(register, "f32") for register in d], _ELEMENTS[type]
    # The operands are gathered as [warps, row of tiles, row, column of tiles, thread in the row].
    a_reads = [(index % 2, index // 2, reader(register, "b32")) for index, register in enumerate(a)]
    b_reads = [(0, index, reader(register, "b32")) for index, register in enumerate(b)]
    c_reads = [reader(register, "f32") for register in c]

    def matrix(programs, reads, height):
        words = np.empty((programs.size // WARP, height // 8, 8, len(b), 4), np.uint32)
        for row, column, read in reads:
            words[:, row, :, column] = programs.full(read(programs)).reshape(-1, 8, 4)
        return elements(words.reshape(len(words), height, -1))

    def run(programs, mask):
        require_whole_warps(mask)
        product = matrix(programs, a_reads, 16) @ matrix(programs, b_reads, 8).transpose(0, 2, 1)
        products = product.reshape(-1, 2, WARP, 2).transpose(1, 3, 0, 2).reshape(4, *programs.shape)
        sums = [product + read(programs) for product, read in zip(products, c_reads, strict=True)]
        for write, values in zip(writes, sums, strict=True):
            write(programs, values, mask)

    return run
