"""Launches a kernel: the order of its programs, and their control flow."""

import numpy as np

from tests.gpu.support.ptx import arithmetic, collectives, transfers  # noqa: F401 (they fill the table)
from tests.gpu.support.ptx.collectives import WARP
from tests.gpu.support.ptx.decoding import decode
from tests.gpu.support.ptx.fault import Fault
from tests.gpu.support.ptx.memory import GlobalMemory, SharedMemory
from tests.gpu.support.ptx.ordering import Ordering
from tests.gpu.support.ptx.parsing import parse
from tests.gpu.support.ptx.programs import Programs, warp_dtype
from tests.gpu.support.ptx.registers import constant, reader

_THREADS_AT_ONCE = 4096
_BRANCHES = ("bra", "bra.uni", "brx.idx", "ret")


def _patience(instruction):
    """Of threads that have diverged, those at the least patient instruction go first. So they meet where they must."""
    if instruction.opcode.startswith(("bar.sync", "barrier", "cp.async.commit", "cp.async.wait")):
        return 2  # for the whole program
    return 1 if ".sync" in instruction.opcode else 0


class Kernel:
    def __init__(self, text, shared_bytes):
        self.entry, self.shared_bytes = parse(text), shared_bytes
        self._steps = [self._decode(instruction) for instruction in self.entry.instructions]
        self._patience = np.array([*map(_patience, self.entry.instructions), 3])  # the end is the most patient

    def launch(self, grid, parameters, spans, seed=0):
        """`parameters` are bits, and `spans` the ranges of addresses that it may use. `seed` orders the programs."""
        grid, threads = (*grid, 1, 1)[:3], self.entry.threads
        memory = GlobalMemory(spans, Ordering(grid, threads // WARP))
        common = {name: constant(x, bits) for (name, bits), x in zip(self.entry.parameters, parameters, strict=True)}
        common |= {f"%nctaid.{axis}": constant(size, 32) for axis, size in zip("xyz", grid, strict=True)}
        thread = np.arange(threads, dtype=np.uint32)[None]
        common |= {"%tid.x": thread, "%laneid": thread % WARP, "%ntid.x": constant(threads, 32)}

        order, at_once = np.random.default_rng(seed).permutation(np.prod(grid)), _THREADS_AT_ONCE // threads
        for start in range(0, len(order), at_once):
            ids = order[start : start + at_once]
            indices = np.array(np.unravel_index(ids, grid), np.uint32)[:, :, None]
            registers = common | {f"%ctaid.{axis}": index for axis, index in zip("xyz", indices, strict=True)}
            shared = SharedMemory(len(ids), self.shared_bytes, warp_dtype(threads))
            slots, positions = np.arange(len(ids)), np.zeros(threads, int)
            waiting = [Programs(ids, slots, threads, registers, memory, shared, [[]], positions)]
            with np.errstate(all="ignore"):
                while waiting:
                    waiting += self._advance(waiting.pop())
        try:
            memory.ordering.check()
        except Fault as fault:
            raise Fault(f"{self.entry.name}: {fault}") from None

    def _decode(self, instruction):
        """The instruction, a function that gives its guard's mask, and one that executes it unless it is a branch."""
        try:
            read = instruction.guard and reader(instruction.guard, "pred")
            guard = (lambda programs: ~read(programs)) if instruction.is_negated else read
            return instruction, guard, None if instruction.opcode in _BRANCHES else decode(instruction)
        except (Fault, TypeError) as fault:  # the latter for the wrong number of operands
            raise Fault(f"{self.entry.name}: {fault}, in {instruction}") from None

    def _advance(self, programs):
        """Runs some of the threads as far as the next branch. Returns the programs that have not ended."""
        positions, ordering, end = programs.positions, programs.memory.ordering, len(self._steps)
        position = int(positions[(self._patience[positions] * end + positions).argmin()])
        if position == end:
            return []
        is_here = positions == position
        active = None if is_here.all() else is_here[None]
        while position < end:
            instruction, guard, execute = self._steps[position]
            position, mask = position + 1, active
            if guard:
                mask = guard(programs) if active is None else guard(programs) & active
            if not execute:
                target = self._target(instruction, programs) if instruction.operands else end
                return self._branch(programs, np.where(True if mask is None else mask, target, position), is_here)
            if not guard or (count := np.count_nonzero(mask)):
                ordering.instruction = instruction
                try:
                    execute(programs, None if guard and count == mask.size else mask)
                except Fault as fault:
                    raise Fault(f"{self.entry.name}: {fault}, in {instruction}") from None
            if active is not None:  # others may be waiting at the next instruction
                break
        programs.positions = np.where(is_here, position, positions)
        return [programs]

    def _target(self, branch, programs):
        """A position, or one for each thread. The index of a thread that does not take the branch may be anything."""
        if branch.opcode != "brx.idx":
            return self.entry.labels[branch.operands[0]]
        index, table = branch.operands
        positions = [self.entry.labels[label] for label in self.entry.jump_tables[table]]
        return np.take(positions, reader(index, "u32")(programs), mode="clip")

    @staticmethod
    def _branch(programs, targets, is_here):
        positions = np.atleast_2d(np.where(is_here, targets, programs.positions))
        if (positions == positions[0]).all():
            programs.positions = positions[0]
            return [programs]
        ways = {}
        for row, way in enumerate(positions):
            ways.setdefault(way.tobytes(), []).append(row)
        return [programs.part(np.array(rows), positions[rows[0]]) for rows in ways.values()]
