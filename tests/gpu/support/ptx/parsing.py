"""Reads the text of a PTX module that has one kernel."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tests.gpu.support.ptx.fault import Fault

SPECIAL_REGISTERS = ["%tid.x", "%ntid.x", "%laneid", *(f"%{n}ctaid.{axis}" for n in ("", "n") for axis in "xyz")]
SHARED_BASE = "global_smem"  # Triton's name for the start of a program's shared memory

_STATEMENT = re.compile(
    r"""\.loc\s+(?P<file>\d+)\s+(?P<line>\d+).*
    | \.pragma\s.* | [{}]
    | \.reg\s+\.(?P<type>\w+)\s+(?P<names>[^;]+);
    | (?P<table>[\w$]+):\s*\.branchtargets(?P<targets>[^;]+);
    | (?P<label>[\w$]+):(?!:)
    | (?:@(?P<negated>!?)(?P<guard>\S+)\s+)? (?P<opcode>[^\s;]+) (?P<operands>[^;]*);""",
    re.VERBOSE,
)


class Register(NamedTuple):
    name: str
    bits: int


class Address(NamedTuple):
    base: Register | int
    offset: int


@dataclass(frozen=True)
class Instruction:
    opcode: str  # with its modifiers
    operands: list  # each a Register, an Address, the bits of a number, a label, or a list of registers and numbers
    guard: Register | None
    is_negated: bool
    text: str
    source: str  # the line of Python that it comes from

    def __str__(self):
        return f"`{self.text}` ({self.source})"


@dataclass(frozen=True)
class Entry:
    name: str
    threads: int
    parameters: list[Register]
    instructions: list[Instruction]
    labels: dict[str, int]
    jump_tables: dict[str, list[str]]  # of labels


@cache
def bits_of(type):
    return 1 if type == "pred" else 32 if type.endswith("16x2") else int(re.search(r"\d+", type)[0])


def _operand(text, widths):
    text = text.strip()
    if text.startswith("{"):
        return [_operand(item, widths) for item in text[1:-1].split(",")]
    if text.startswith("["):
        base, _, offset = text[1:-1].partition("+")
        return Address(_operand(base, widths), int(offset or 0))
    if bits := widths.get(text) or widths.get(text.rstrip("0123456789") + "<>"):
        return Register(text, bits)
    if text.startswith(SHARED_BASE):
        return int(text.removeprefix(SHARED_BASE) or 0)
    if re.fullmatch(r"0[fFdD][0-9A-Fa-f]+", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0x[0-9A-Fa-f]+|\d+)U?", text):
        return int(text.removesuffix("U"), 0)
    return text


def parse(text):
    files = {number: Path(path).name for number, path in re.findall(r'\.file\s+(\d+)\s+"(.*?)"', text)}
    text = re.sub(r"//.*", "", text.partition(".section")[0])
    name, declared, directives, body = re.search(r"\.entry (\w+)\((.*?)\)(.*?)\{(.*)\}", text, re.DOTALL).groups()
    if not (threads := re.search(r"\.reqntid (\d+)\s", directives)):
        raise Fault(f"{name}: the number of threads is not declared")
    parameters = [Register(name, int(bits)) for bits, name in re.findall(r"\.param \.\D(\d+).* (\w+)", declared)]

    widths = dict.fromkeys(SPECIAL_REGISTERS, 32) | dict(parameters)
    instructions, labels, jump_tables, source = [], {}, {}, "no source line"
    for found in _STATEMENT.finditer(body):
        if found["file"]:
            source = f"{files.get(found['file'])}:{found['line']}"
        elif found["type"]:
            names = re.sub(r"<\d+>", "<>", found["names"]).replace(",", " ").split()
            widths |= dict.fromkeys(names, bits_of(found["type"]))
        elif found["table"]:
            jump_tables[found["table"]] = found["targets"].replace(",", " ").split()
        elif found["label"]:
            labels[found["label"]] = len(instructions)
        elif found["opcode"]:
            items = re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", found["operands"], re.DOTALL)
            operands, guard = [_operand(item, widths) for item in items], found["guard"]
            guard, statement = guard and _operand(guard, widths), " ".join(found[0].split())
            instructions.append(
                Instruction(found["opcode"], operands, guard, bool(found["negated"]), statement, source)
            )
    return Entry(name, int(threads[1]), parameters, instructions, labels, jump_tables)
