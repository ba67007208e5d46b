"""Translates a rule that was written for KTransformers, an entry at a time. Ours pass unchanged."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from ktransformers.errors import KTransformersError, unknown_name
from ktransformers.legacy import rule_tables as tables
from ktransformers.legacy.classes import stock_class


@dataclass(frozen=True)
class Translation:
    key: str  # such as match.class or kwargs.backend
    old: str
    new: str | None  # None drops the entry
    note: str | None = None


class RuleTranslator:
    def __init__(
        self,
        sections: Mapping[str, Mapping[Any, Any]],
        config: PreTrainedConfig,
        compile_pattern: Callable[[str], Callable[[str], bool]],
    ) -> None:
        """`sections` are a rule's `match`, `replace` and `kwargs`, as they are written."""
        self._compile_pattern = compile_pattern
        self._match = dict(sections["match"])
        self._kwargs = {str(name).lower(): _text(value) for name, value in sections["kwargs"].items()}
        self._config = config
        named = _text(sections["replace"].get("class", tables.DEFAULT))
        # None for a user's own, whose kwargs mean what it likes.
        self._operator = tables.DEFAULT if named.lower() == tables.DEFAULT else tables.OPERATORS.get(named)
        self._is_renamed = named in tables.OPERATORS and self._operator != named

    def translate(self, section: str, key: object, value: object) -> Translation | None:
        """None if the entry can stay, or is a mistake that the rule parser will name."""
        name, text = str(key).lower(), _text(value)
        for each in value.values() if isinstance(value, dict) else [value]:
            _refuse_unsupported(name, _text(each))
        new, note = text, None
        if (section, name) == ("match", "name") and text:
            new = self._pattern(text)
        elif (section, name) == ("match", "class"):
            new = stock_class(text) or text
        elif (section, name) == ("replace", "class") and self._is_renamed:
            new = tables.OPERATORS[text]
            note = "the stock module is already right" if new == tables.DEFAULT else None
        elif section == "kwargs" and self._operator:
            return self._kwarg(name, text)
        return None if new == text else Translation(f"{section}.{name}", text, new, note)

    def _pattern(self, pattern: str) -> str:
        for old, new in tables.RENAMED_MODULES.get(self._config.model_type, {}).items():
            pattern = pattern.replace(old, new)
        if "rotary" not in (pattern + _text(self._match.get("class"))).lower():
            return pattern
        # Each layer had a rotary module. Now they share one.
        old_keys = map(tables.OLD_ROTARY_KEY.format, range(getattr(self._config, "num_hidden_layers", 0)))
        with suppress(KTransformersError):  # the rule parser will name the mistake
            is_in = self._compile_pattern(pattern)
            if not is_in(tables.ROTARY_KEY) and any(map(is_in, old_keys)):
                return f"{pattern}|^{re.escape(tables.ROTARY_KEY)}$"
        return pattern

    def _kwarg(self, name: str, text: str) -> Translation | None:
        assert self._operator is not None
        key, ignored = f"kwargs.{name}", tables.IGNORED_KWARGS[self._operator]
        if self._operator == tables.DEFAULT and not self._is_renamed:
            return None
        if name in ignored:
            if name == "backend" and text.lower() not in map(str.lower, tables.BACKENDS):
                raise KTransformersError(unknown_name("backend", text, tables.BACKENDS))
            return Translation(key, text, None, ignored[name])
        if name not in ("generate_op", "prefill_op"):
            return None
        op = next((ours for theirs, ours in tables.OPS.items() if theirs.lower() == text.lower()), text)
        # Our Marlin op would round floats to fewer bits than were asked for.
        if op is None or (op.lower() == "klinearmarlin" and self._kwargs.get("num_bits", "4") != "4"):
            return Translation(key, text, None, "the weights' own type chooses the kernel")
        return None if op == text else Translation(key, text, op)


def _refuse_unsupported(key: str, text: str) -> None:
    for pattern, purpose, instead in tables.REFUSED.get(key, ()):
        if re.search(pattern, text, re.IGNORECASE):
            raise KTransformersError(
                f"{text} is for {purpose}, which this package does not support. Use {instead}. "
                "Or give no rule file: the default rules fit any model and machine."
            )


def _text(value: object) -> str:
    """Empty for a list or a mapping."""
    return str(value).strip() if isinstance(value, str | int | float) else ""
