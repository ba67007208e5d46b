"""The instructions that access memory. The memories take flat arrays, with an entry for each active thread."""

import numpy as np

from tests.gpu.support.ptx.arithmetic import INTEGER_FUNCTIONS
from tests.gpu.support.ptx.collectives import WARP, require_whole_warps
from tests.gpu.support.ptx.decoding import decodes
from tests.gpu.support.ptx.fault import Fault
from tests.gpu.support.ptx.registers import dtype_of, reader, writer

DATA = "(?:.v[24])?.(?P<type>[sub](?:8|16|32|64)|f32)"
EVICTION = "(?:.L1::evict_(?:first|last))?"


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


def _locator(address, space):
    """A function of the programs and the mask, which gives the memory, the addresses, and the warps that use them."""
    read = reader(address.base, "s64" if space == "global" else "s32")

    def locate(programs, mask):
        addresses = read(programs) + address.offset
        if space == "global":
            return programs.memory, programs.active(addresses, mask), programs.active(programs.warps, mask)
        shared = programs.shared
        places = programs.active(shared.place(programs.slots, addresses), mask)
        return shared, places, programs.active(programs.warp_bits, mask)

    return locate


@decodes(f"ld.(?P<space>global)(?:.ca|.cg|.nc)?{EVICTION}{DATA}")
@decodes(f"ld.(?P<space>shared)(?:::cta)?{DATA}")
def load(targets, address, space, type):
    writes, locate = [writer(target, type) for target in _listed(targets)], _locator(address, space)
    dtype = dtype_of(type)

    def run(programs, mask):
        memory, addresses, warps = locate(programs, mask)
        values = memory.read(addresses, dtype.itemsize * len(writes), warps).view(dtype)
        for write, column in zip(writes, values.T, strict=True):
            write(programs, programs.spread(column, mask), mask)

    return run


@decodes(f"st.(?P<space>global)(?:.wb|.cg|.cs|.wt)?{EVICTION}{DATA}")
@decodes(f"st.(?P<space>shared)(?:::cta)?{DATA}")
def store(address, sources, space, type):
    reads, locate = [reader(source, type) for source in _listed(sources)], _locator(address, space)

    def run(programs, mask):
        memory, addresses, warps = locate(programs, mask)
        values = np.stack([programs.active(read(programs), mask) for read in reads], 1)
        memory.write(addresses, values.view(np.uint8), warps)

    return run


@decodes("ldmatrix.sync.aligned.m8n8.x[124](?P<transposed>.trans)?.shared(?:::cta)?.b16")
def load_matrices(targets, address, transposed):
    """Eight threads give the addresses of each matrix's rows. Each thread of the warp gets two of its elements."""
    writes, locate = [writer(target, "b32") for target in _listed(targets)], _locator(address, "shared")

    def run(programs, mask):
        require_whole_warps(mask)
        giving = mask
        if len(writes) < 4:
            giving = (programs.registers["%laneid"] < 8 * len(writes)) & (True if mask is None else mask)
        shared, addresses, warps = locate(programs, giving)
        matrices = shared.read(addresses, 16, warps).view(np.uint16).reshape(-1, len(writes), 8, 8)
        matrices = matrices.transpose(1, 0, 3, 2) if transposed else matrices.transpose(1, 0, 2, 3)
        for write, pairs in zip(writes, np.ascontiguousarray(matrices).view(np.uint32), strict=True):
            write(programs, programs.spread(pairs.reshape(len(pairs) * WARP), mask), mask)

    return run


@decodes(
    "atom.global.(?:gpu|sys).(?P<order>relaxed|acquire|release|acq_rel)"
    ".(?P<name>add|min|max|and|or|xor|exch).(?P<type>[sub](?:32|64)|f32)"
)
def atomic(target, address, source, order, name, type):
    write, locate, read = writer(target, type), _locator(address, "global"), reader(source, type)
    function = (lambda old, new: new) if name == "exch" else INTEGER_FUNCTIONS[name]

    def run(programs, mask):
        memory, addresses, warps = locate(programs, mask)
        old = memory.update(addresses, function, programs.active(read(programs), mask), warps, order)
        write(programs, programs.spread(old, mask), mask)

    return run


@decodes("cp.async.c[ag].shared(?:::cta)?.global(?:.L2::(?:64|128|256)B)?")
def start_copy(target, source, size, source_size=None):
    """A thread whose source size is zero reads nothing, and copies zeros."""
    locate_target, locate_source = _locator(target, "shared"), _locator(source, "global")
    read_size = reader(size if source_size is None else source_size, "u32")

    def run(programs, mask):
        sizes = programs.active(read_size(programs), mask)
        is_read = sizes == size
        if sizes[~is_read].any():
            raise Fault("unknown source size: only all and nothing are implemented")
        data = np.zeros((len(sizes), size), np.uint8)
        memory, addresses, warps = locate_source(programs, mask)
        data[is_read] = memory.read(addresses[is_read], size, warps[is_read])
        shared, addresses, warps = locate_target(programs, mask)
        programs.copies[-1].append(shared.start_copy(addresses, data, warps))

    return run


def _require_all_threads(mask):
    if mask is not None:
        raise Fault("groups of copies are implemented only for all of a program's threads at once")


@decodes("cp.async.commit_group")
def commit_copies():
    def run(programs, mask):
        _require_all_threads(mask)
        programs.copies.append([])

    return run


@decodes("cp.async.wait_group")
def wait_for_copies(pending):
    """Copies complete as late as they may, which is here."""

    def run(programs, mask):
        _require_all_threads(mask)
        while len(programs.copies) - 1 > pending:
            for copy in programs.copies.pop(0):
                programs.shared.finish_copy(copy)

    return run
