"""The table of instructions. Each is decoded once, into a function of the programs and the mask of active threads.

A pattern must match the whole opcode, so a modifier that is not implemented is an error.
"""

import re
from functools import cache

from tests.gpu.support.ptx.fault import Fault

_decoders = []


def decodes(pattern):
    """The decoder is called with the operands, and the pattern's named groups as keywords."""

    def register(decoder):
        _decoders.append((re.compile(pattern.replace(".", r"\.")), decoder))
        return decoder

    return register


@cache
def _find(opcode):
    for pattern, decoder in _decoders:
        if found := pattern.fullmatch(opcode):
            return decoder, found.groupdict()
    raise Fault("unknown instruction or modifier")


def decode(instruction):
    decoder, modifiers = _find(instruction.opcode)
    return decoder(*instruction.operands, **modifiers)
