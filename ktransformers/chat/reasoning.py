"""Finds a model's reasoning markers, such as <think>, and its levels of reasoning effort, by probing its template."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from ktransformers.chat.detokenizer import Vocabulary
from ktransformers.chat.messages import Json
from ktransformers.chat.template import ANSWER, QUESTION, REASONING_KEYS, ChatTemplate
from ktransformers.chat.tool_formats import HARMONY

ReasoningState = Literal["open", "closed", "possible", "unknown to the model"]  # at the prompt's end

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS = get_args(Effort)

_SWITCHES = ("enable_thinking", "thinking")
_THINKING_MODES = {"enabled": "disabled", "thinking": "chat"}  # on and off, for MiniMax-M3 and for DeepSeek
_THOUGHT = "probe_thought"
_TAG = re.compile(r"<[^<>\n]+>|\[[^\[\]\n]+\]|◁[^◁▷\n]+▷")
_OF_THINKING = re.compile("think|thought|reason", re.IGNORECASE)


@dataclass(frozen=True)
class ReasoningMarkers:
    start: str = "<think>"
    end: str = "</think>"
    answer_start: str = ""  # starts an answer without reasoning, if the model marks that too
    parts: tuple[str, ...] = ()  # added tokens inside a longer marker, which are never shown as text
    are_known: bool = True  # whether the model was trained on them. If not, a prompt may still ask for them.

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.start, self.end, self.answer_start)))

    def after(self, prompt: str) -> ReasoningState:
        """Whether the prompt ends inside the reasoning, after it, or before it."""
        end = prompt[-200:].rstrip()
        if end.endswith(self.texts):
            return "closed" if end.endswith(self.texts[1:]) else "open"
        return "possible" if self.are_known else "unknown to the model"


def reasoning_markers(template: ChatTemplate, vocabulary: Vocabulary) -> ReasoningMarkers:
    if template.capabilities.tool_format is HARMONY:  # which has a parser of its own
        return ReasoningMarkers(are_known=False)
    on, off = (_after_question(template.probe([QUESTION], options=thinking_kwargs(is_on))) for is_on in (True, False))
    markers = (
        _from_rendered_reasoning(template, on, off)
        or _from_empty_reasoning(on, off)
        or _from_tag_names(template.source, vocabulary.added)
    )
    tags = (text for text, token in vocabulary.added.items() if token in vocabulary.special or _TAG.fullmatch(text))
    parts = (text for text in tags if any(text in marker and text != marker for marker in markers.texts))
    return replace(markers, parts=tuple(parts))


def _from_rendered_reasoning(template: ChatTemplate, on: str, off: str) -> ReasoningMarkers | None:
    """Renders a message with reasoning. `on` and `off` are the generation prompts with and without thinking."""
    thought = dict.fromkeys(REASONING_KEYS, _THOUGHT)
    blocks = [{"type": "thoughts", "text": _THOUGHT}, {"type": "response", "text": ANSWER["content"]}]  # for Apertus
    messages: list[Json] = [ANSWER | thought, ANSWER | {"content": {"blocks": blocks}}]
    texts = (template.probe([QUESTION, message], options=thinking_kwargs(True)) for message in messages)
    plain = next((text for text in texts if _THOUGHT in text and "blocks" not in text), "")
    # Gemma 4 keeps only the reasoning that leads to a call.
    text = plain or template.probe_call(fields=thought, options=thinking_kwargs(True))
    before, found, after = _after_question(text).partition(_THOUGHT)
    between = after.partition(ANSWER["content"])[0].strip()
    if not found or not (first := _TAG.match(between)):
        return None
    end = between if plain and not _OF_THINKING.search(first[0]) else first[0]

    last = max((tag.start() for tag in _TAG.finditer(before)), default=0)
    header = os.path.commonprefix([before, on, off])  # noqa: RUF071 (they are no paths)
    if end == first[0] and _TAG.match(before, last) and _OF_THINKING.search(before, last):
        start = before[last:].strip()
    else:
        start = before.removeprefix(header).strip() or on.removeprefix(header).strip()
    direct = _after_question(template.probe([QUESTION, ANSWER])).partition(ANSWER["content"])[0]
    answer_start = direct.removeprefix(header).strip()
    # Without reasoning, MiniMax-M3 writes its whole end marker, and others the last part of a long one.
    is_marked = answer_start == end if end == first[0] else answer_start != end and end.endswith(answer_start)
    return ReasoningMarkers(start, end, answer_start if is_marked else "") if start else None


def _from_empty_reasoning(on: str, off: str) -> ReasoningMarkers | None:
    """Many templates turn thinking off by starting the answer with a pair of markers around nothing."""
    empty = off.removeprefix(on).strip() if off.startswith(on) else ""
    tags = list(_TAG.finditer(empty))
    if len(tags) == 2 and tags[0].start() == 0 and _OF_THINKING.search(empty):
        return ReasoningMarkers(empty[: tags[1].start()].strip(), tags[1][0])
    return None


def _from_tag_names(source: str, added_tokens: Collection[str]) -> ReasoningMarkers:
    """Looks for a closing tag such as [/THINK], first in the template and then in the vocabulary."""
    usual = ReasoningMarkers()
    for tags in (re.findall(r"[<\[◁]/[\w:|]+[>\]▷]", source), added_tokens):
        ends = [tag for tag in tags if tag[1:2] == "/" and _TAG.fullmatch(tag) and _OF_THINKING.search(tag)]
        if usual.end in ends:
            return usual
        if ends:
            return ReasoningMarkers(ends[0].replace("/", "", 1), ends[0])
    return ReasoningMarkers(are_known=usual.start in added_tokens)


def effort_levels(template: ChatTemplate) -> dict[str, str]:
    """Maps each of `EFFORTS` to the nearest level that the template supports. A tie goes to the higher one."""
    if "reasoning_effort" not in template.source:
        return {}
    if template.capabilities.tool_format is HARMONY:  # its template prints any level, so probes tell nothing
        return {level: _nearest(level, ("low", "medium", "high")) for level in EFFORTS}
    texts = {level: template.probe([QUESTION], options=thinking_kwargs(level)) for level in (*EFFORTS, "probe_level")}
    unknown = texts["probe_level"]  # empty if the template raises on a level that it lacks
    known = [
        level
        for level in EFFORTS[1:]
        if texts[level] and (texts[level] != unknown or re.search(f"""['"]{level}['"]""", template.source))
    ]
    if not known:
        return {}
    # A default that has no name, as in DeepSeek-V4, is the level below the named ones.
    has_bare_default = unknown and all(texts[level] != unknown for level in known)
    can_turn_off = texts["none"] != unknown  # GLM-5.3 cannot, and would take "none" for its highest level
    kept = EFFORTS[: EFFORTS.index(known[0]) if has_bare_default else int(can_turn_off)]
    return {level: level if level in kept and texts[level] else _nearest(level, known) for level in EFFORTS}


def _nearest(level: str, known: Collection[str]) -> str:
    return min(known, key=lambda each: (abs(EFFORTS.index(each) - EFFORTS.index(level)), -EFFORTS.index(each)))


def thinking_kwargs(level: str | bool | None) -> Json:
    """The template variables for an effort level, or for on and off. Most templates have only the switch."""
    if level is None:
        return {}
    switches: Json = dict.fromkeys(_SWITCHES, level not in (False, "none"))
    return switches if isinstance(level, bool) else {"reasoning_effort": level, **switches}


def with_thinking_switches(options: Mapping[str, Any], source: str = "") -> Json:
    """Whichever switch the options set also sets the others, so that it overrides a default under another name.

    An effort of "none" is a switch too. The template's `source` tells which values its `thinking_mode` takes.
    """
    is_on = next((options[name] for name in _SWITCHES if isinstance(options.get(name), bool)), None)
    if is_on is None and options.get("reasoning_effort") == "none":
        is_on = False
    switches = thinking_kwargs(is_on)
    for on, off in _THINKING_MODES.items():
        if switches and re.search(rf"""thinking_mode\s*==\s*['"]{on}['"]""", source):
            switches["thinking_mode"] = on if is_on else off
    return {**switches, **options}


def turns_thinking_off(options: Mapping[str, Any]) -> bool:
    is_mode_off = options.get("thinking_mode") in _THINKING_MODES.values()
    return is_mode_off or with_thinking_switches(options).get("enable_thinking") is False


def with_known_effort(options: Mapping[str, Any], levels: Mapping[str, str]) -> Json:
    """Makes the effort agree with the switch, and be one of the template's. `levels` is from `effort_levels`."""
    options, is_on = dict(options), options.get("enable_thinking")
    if is_on is True and options.get("reasoning_effort") == "none":
        del options["reasoning_effort"]
    elif is_on is False and levels.get("none", "none") != "none":  # it cannot stop reasoning, but can reason less
        options.setdefault("reasoning_effort", "none")
    if level := levels.get(str(options.get("reasoning_effort"))):
        options["reasoning_effort"] = level
    return options


def _after_question(text: str) -> str:
    return text.rpartition(QUESTION["content"])[2]
