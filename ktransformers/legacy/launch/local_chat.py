"""The flags of KTransformers v0.3's local_chat.py, for `ktransformers chat`."""

from collections.abc import Iterable

from ktransformers.legacy.launch import table
from ktransformers.legacy.launch.table import Flag, Line, OwnFlags, Table, apply, name_rules, read, refused, renamed


def translate(words: Iterable[str], own: OwnFlags) -> Line:
    line, found = read("chat", words, FLAGS, own)
    apply(FLAGS, line, found)
    return line


def _choose_mode(line: Line, flag: Flag) -> None:
    if flag.choice(("normal", "long_context")) == "long_context":
        refused("leave it out, and the model attends to every token")(line, Flag(f"{flag.name} long_context"))


# Their other flags are ours too.
FLAGS: Table = {
    "--optimize-config-path FILE": name_rules,
    "--cpu-infer N": table.use_threads,
    "--mode NAME": _choose_mode,
    # As Python Fire turns a switch off.
    "--nouse-cuda-graph": renamed("--no-use-cuda-graph", lambda flag: None),
    "--noforce-think": renamed("--no-force-think", lambda flag: None),
}
