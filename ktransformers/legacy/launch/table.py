"""Tables of flags, and how one is applied to the words of a command line."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from ktransformers.errors import KTransformersError, unknown_name
from ktransformers.legacy.launch.line import Flag, Line

Action = Callable[[Line, Flag], object]

# A row's key is a usage: "--a" is a switch, "--a X" takes a value and "--a X..." several, and "--a|--b" has two names.
# The rows act in their order, so one may rely on those above it.
Table = Mapping[str, Action]

_SHIPPED_RULES = "optimize/optimize_rules/"  # as their tutorials name them, from inside their checkout


@dataclass(frozen=True)
class OwnFlag:
    name: str  # the first of its names
    takes_value: bool


OwnFlags = Mapping[str, OwnFlag]  # a command's, under each of their names


def renamed(name: str, read: Callable[[Flag], object] = lambda flag: flag.value) -> Action:
    return lambda line, flag: line.give(flag, name, read(flag))


def idle(reason: str) -> Action:
    """For a flag that has no meaning here."""
    return lambda line, flag: line.note_idle(flag, reason)


def refused(reason: str) -> Action:
    """For a flag without which the answers would be others than the user expects."""

    def refuse(line: Line, flag: Flag) -> None:
        raise KTransformersError(f"{flag.name} is not supported: {reason}.")

    return refuse


def each(usages: str, action: Action) -> Table:
    """Rows that do the same, with commas between their usages."""
    return {usage.strip(): action for usage in usages.split(",")}


def name_model(line: Line, flag: Flag) -> None:
    if line.operands not in ([], [flag.value]):
        raise KTransformersError(f"{flag.name} names {flag.value}, and {line.operands[0]} is given too. Give one.")
    line.operands = [flag.value]


def name_rules(line: Line, flag: Flag) -> None:
    if _SHIPPED_RULES in flag.value and not os.path.lexists(os.path.expanduser(flag.value)):
        line.note_idle(flag, f"{flag.value} is not here, and the default rules fit every model")
    else:
        line.give(flag, "--rules", flag.value)


def read(command: str, words: Iterable[str], table: Table, own: OwnFlags) -> tuple[Line, dict[str, Flag]]:
    """The line with only our flags, and theirs by their row. Of a flag that is repeated, the last counts."""
    rows = {name: usage for usage in table for name in usage.partition(" ")[0].split("|")}
    line, found, rest = Line([command]), {}, deque(words)
    while rest:
        word = rest.popleft()
        typed, has_value, value = word.partition("=")
        name, attached = typed.replace("_", "-"), value if has_value else None
        if word == "--":
            line.operands += rest
            break
        if not word.startswith("-"):
            line.operands.append(word)
        elif usage := rows.get(name):
            found[usage] = Flag(typed, _take(typed, attached, rest, usage) or "")
        elif flag := own.get(name):
            if flag.takes_value and attached is None and rest:
                attached = rest.popleft()  # even one that looks like a flag, as typer has it
            line.own.append((flag.name, _take(typed, attached, rest, f"{name} X" if flag.takes_value else name)))
        else:
            raise KTransformersError(unknown_name("flag", typed, {*rows, *own}))
    return line, found


def apply(table: Table, line: Line, found: Mapping[str, Flag]) -> None:
    for usage, action in table.items():
        if usage in found:
            action(line, found[usage])


def _take(name: str, attached: str | None, rest: deque[str], usage: str) -> str | None:
    """A flag's value, from behind its "=" or off the front of `rest`."""
    if " " not in usage:
        if attached is not None:
            raise KTransformersError(f"{name} takes no value.")
        return None
    if attached is not None:
        return attached
    takes_several, values = usage.endswith("..."), list[str]()
    while rest and not _is_flag(rest[0]) and (takes_several or not values):
        values.append(rest.popleft())
    if not values and not takes_several:
        raise KTransformersError(f"{name} needs a value.")
    return " ".join(values)


def _is_flag(word: str) -> bool:
    return word.startswith("-") and not word[1:2].isdigit()
