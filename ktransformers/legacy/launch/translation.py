"""From any command line to ours."""

import re
from collections.abc import Callable, Sequence

from ktransformers.legacy.launch import converters, local_chat, server, sglang
from ktransformers.legacy.launch.table import TRUTH, Line, OwnFlags

OLD_SERVER, OLD_CHAT = "server.main", "local_chat"  # each stands for a command, in the module of that name

_HELP = {"-h", "--help"}
_SWITCH = re.compile(r"--(force[-_]think|use[-_]cuda[-_]graph)(?:=(\w+))?")
_DIALECTS = {
    "serve": ("serve", sglang.translate),
    OLD_SERVER: ("serve", server.translate),
    OLD_CHAT: ("chat", local_chat.translate),
    "convert": ("convert", converters.translate),
}


def translate(arguments: Sequence[str], own_flags: Callable[[str], OwnFlags]) -> Line:
    """`own_flags` gives those of a command."""
    words = _fold_switches(arguments)
    if words and words[0].startswith("--") and words[0] not in (*_HELP, "--version"):
        words.insert(0, OLD_SERVER)  # their `ktransformers` was the server
    if not words or words[0] not in _DIALECTS:
        return Line(words)
    command, translate_words = _DIALECTS[words[0]]
    return Line([command, "--help"]) if _HELP.intersection(words) else translate_words(words[1:], own_flags(command))


def _fold_switches(arguments: Sequence[str]) -> list[str]:
    """`--force_think True` and `--use_cuda_graph=False`, on any command."""
    folded, rest = [], list(arguments)
    while rest:
        argument = rest.pop(0)
        if switch := _SWITCH.fullmatch(argument):
            value = (switch[2] or (rest.pop(0) if rest and rest[0].lower() in TRUTH else "true")).lower()
            if value in TRUTH:
                argument = f"--{switch[1]}" if TRUTH[value] else f"--no-{switch[1]}"
        folded.append(argument)
    return folded
