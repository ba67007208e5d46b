"""The regular expressions of rules, which can neither hang nor fill the memory."""

import re
import sys
import time
from importlib import import_module
from typing import Any

import regex

from ktransformers.errors import KTransformersError

_parser = import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")

_MAX_PARTS = 4096
_MAX_SECONDS = 1  # of CPU time, over all searches. A usual pattern takes microseconds for a name.


class NamePattern:
    """Python's syntax, run by the `regex` package, since `re` has no time limit."""

    def __init__(self, text: str, where: str) -> None:
        self._text, self._where, self._seconds_left = text, where, float(_MAX_SECONDS)
        try:
            if _count_parts(_parser.parse(text)) > _MAX_PARTS:
                raise KTransformersError(f"{text!r} has over {_MAX_PARTS:,} parts, with its repeats written out.")
            re.compile(text)
            self._compiled = regex.compile(text, cache_pattern=False)
        except (re.error, regex.error, OverflowError, RecursionError, ValueError) as error:
            raise KTransformersError(f"{text!r} is not a valid regular expression: {error}.") from error

    def is_in(self, name: str) -> bool:
        # The timeout counts the time of the process's other threads too, so it may come early.
        while self._seconds_left > 0:
            start = time.thread_time()
            try:
                return self._compiled.search(name, timeout=self._seconds_left, concurrent=False) is not None
            except TimeoutError:
                continue
            finally:
                self._seconds_left -= time.thread_time() - start
        raise KTransformersError(
            f"{self._where}: name: {self._text!r} takes over {_MAX_SECONDS} s to search for, and was stopped at "
            f"{name}. Avoid a repeat of something that can match in several ways, such as (.|..)*."
        )


def _count_parts(node: Any) -> int:
    """`regex` compiles one copy for each repetition that is required, and one for the rest."""
    if isinstance(node, _parser.SubPattern):
        return sum(
            (value[0] + 1) * max(1, _count_parts(value[2])) if "REPEAT" in str(kind) else max(1, _count_parts(value))
            for kind, value in node.data
        )
    return sum(map(_count_parts, node)) if isinstance(node, list | tuple) else 0
