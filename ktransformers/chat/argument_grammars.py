"""The grammars of a call's arguments in the formats that do not write them as JSON. They are built in the sandbox."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import llguidance

from ktransformers.chat.lark import ANY_TEXT, Lark, either, literal
from ktransformers.chat.matchers import is_possible, walk
from ktransformers.chat.schemas import Schema, allowed_types, branches, json_type, string_conditions, values_of
from ktransformers.chat.tool_formats import KEY_CHARACTER, ToolCallFormat
from ktransformers.errors import KTransformersError

Branch = list[Schema]  # a value fits all of its parts
TypedBranches = list[tuple[Branch, frozenset[str]]]  # each with the types that it allows

_ABOUT_KEYS = {"patternProperties", "minProperties", "maxProperties"}
BEYOND_PROPERTIES = {"$ref", "allOf", "anyOf", "oneOf", "const", "enum", *_ABOUT_KEYS}
_ABOUT_NUMBERS = {"const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_ANNOTATIONS = {"type", "title", "description", "default", "examples"}
_KEY = re.compile(r'[^<>"\s]([^<>"\n]*[^<>"\s])?')
_ATOM = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)  # in a pattern: an escape, a class or a character
_ANCHORS = {"^", "$", r"\A", r"\z"}
_FLAGS = re.compile(r"\(\?[a-zA-Z-]+\)")  # inline flags, which would also apply to later alternatives

_COMMA, _COLON, _APOSTROPHE = "/, ?/", "/: ?/", literal("'")
_PYTHON_KEY = f"{KEY_CHARACTER}{{1,64}}"
_GEMMA_KEY = f"{KEY_CHARACTER}( ?{KEY_CHARACTER}){{0,127}}"
_WITH_ESCAPES = r"""/([^'\\]|\\[\\'"nrt])*/"""  # between single quotes


class _Arguments:
    """What the formats share: strings whose text is not escaped, which `%json` cannot describe."""

    def __init__(self, lark: Lark, tool_format: ToolCallFormat, root: Schema, is_strict: bool) -> None:
        self._lark = lark
        self._tool_format = tool_format
        self._root = root
        self._is_strict = is_strict

    def _branches(self, schema: object) -> TypedBranches | None:
        """None if the schema has a reference whose target is unknown."""
        found = branches(schema, self._root)
        if any("$ref" in part for branch in found for part in branch):
            return None
        return [(branch, allowed_types(branch)) for branch in found]

    def _raw_string(
        self, found: list[Branch], banned: Collection[str], end: str, conditions: Sequence[str] = ()
    ) -> str | None:
        """The expression for a string and its `end`. None if no string fits, as the model would get stuck in one."""

        def write(lark: Lark) -> str:
            return lark.through(lark.text_without(banned, *conditions), end)

        if not found:
            return None
        if all(alternatives := [" & ".join(self._conditions(branch)) for branch in found]):
            conditions = [either(alternatives), *conditions]
        trial = Lark({})
        source = trial.source(write(trial))
        if conditions and not is_possible(source):
            return None
        if any("pattern" in part for branch in found for part in branch):
            walk(source)
        return write(self._lark)

    def _conditions(self, branch: Branch) -> Iterator[str]:
        for part in branch:
            if (values := values_of(part)) is not None:
                yield either(literal(value) for value in values if isinstance(value, str))
            if "minLength" in part:
                yield f"/(?s:.{{{int(part['minLength'])},}})/"
            if "maxLength" in part:
                yield f"/(?s:.{{0,{int(part['maxLength'])}}})/"
            if "pattern" in part:
                if search := _search(part["pattern"]):
                    yield search
                else:
                    self._refuse_if_strict("a 'pattern' with flags, or with an anchor inside it,")
            if "format" in part:
                self._refuse_if_strict("a string's 'format'")

    def _refuse_if_strict(self, what: str) -> None:
        if self._is_strict:
            raise KTransformersError(f"in the {self._tool_format.name} format, {what} is not supported.")

    def _inexpressible(self, key: str) -> KTransformersError:
        return KTransformersError(f"the {self._tool_format.name} format cannot express {key!r:.80}.")


class TaggedArguments(_Arguments):
    """Arguments in XML-like tags. A string has no quotes there, and any other value is JSON."""

    def __init__(self, lark: Lark, tool_format: ToolCallFormat, root: Schema, is_strict: bool) -> None:
        assert tool_format.parameter
        super().__init__(lark, tool_format, root, is_strict)
        self._delimiters = tool_format.parameter

    def expression(self) -> str:
        root, start = self._root, self._lark.fixed(self._delimiters.start)
        if beyond := BEYOND_PROPERTIES.intersection(root):
            self._refuse_if_strict(f"{min(beyond)!r} at their top level")
        others, required = root.get("additionalProperties", True), root.get("required", ())
        properties = dict(root.get("properties", {}))
        properties |= {key: others for key in required if key not in properties}
        if not properties or beyond:
            value = self._value(True if beyond else others)
            return f"({start} /[A-Za-z0-9_.-]{{1,64}}/ {value})*" if value else ""

        expressions = []
        for key, schema in properties.items():
            value = self._value(schema)
            if value and _KEY.fullmatch(key):
                expressions.append(f"({start} {literal(key)} {value}){'?' * (key not in required)}")
            elif key in required:
                raise self._inexpressible(key)
        return " ".join(expressions)

    def _value(self, schema: object) -> str | None:
        """The expression for a value and the tags around it, or None if no value fits the schema."""
        lark, (_, middle, end) = self._lark, self._delimiters
        found = self._branches(schema)
        if found is None:
            return None if self._is_strict else self._value(True)
        choices = []
        if others := sorted({kind for _, types in found for kind in types} - {"string"}):
            value = lark.json(self._standalone({"allOf": [schema, {"type": others}]}), self._is_strict)
            # Many templates print these as Python does.
            choices.append(f"{either([value, *_constants(found, spellings=(repr,))])} {lark.fixed(end)}")

        # The parser would read a string that looks like another type as that type, and it might then break the schema.
        is_ambiguous = not self._tool_format.before_string and any(
            types - {"string", "null", "boolean"} and not _ANNOTATIONS.issuperset(part)
            for branch, types in found
            for part in branch
        )
        unambiguous = [r"~/\s*[-0-9\[{](?s:.*)/"] * is_ambiguous
        tag, after = end.rstrip(), end[len(end.rstrip()) :]
        choices = [f"{lark.fixed(middle)} {choice}" for choice in choices]
        if string := self._raw_string(_of_type(found, "string"), self._tool_format.value_ends, tag, unambiguous):
            choices.append(f"{lark.fixed(self._tool_format.before_string or middle)} {string} {lark.fixed(after)}")
        return lark.rule(either(choices)) if choices else None

    def _standalone(self, schema: Schema) -> Schema:
        """Embeds the tool's whole schema in a parameter's schema, so that its `$ref`s still resolve."""
        moved = _with_moved_references(schema)
        return schema if moved == schema else {**moved, "$defs": {"tool": _with_moved_references(self._root)}}


class _Members(NamedTuple):
    """One or more members of an object, with commas between them."""

    expression: str
    is_required: bool  # otherwise the object may have none of them


class LiteralArguments(_Arguments):
    """Arguments as Python's or Gemma 4's literals. Their strings differ from JSON's at any depth."""

    def __init__(self, lark: Lark, tool_format: ToolCallFormat, root: Schema, is_strict: bool) -> None:
        super().__init__(lark, tool_format, root, is_strict)
        # The rules of a request's tools are merged, and the same schema may mean something else in another tool.
        self._prefix = f"value_{hashlib.sha256(json.dumps([root, is_strict]).encode()).hexdigest()[:24]}"
        self._values: dict[frozenset[str], str | None] = {}  # by the texts of the schemas
        self._reused: set[str | None] = set()
        self._lacking = ""  # the last required key that could not be written

    def expression(self) -> str:
        found = self._branches(self._root)
        if found is None:
            self._refuse_if_strict("a '$ref' by name at their top level")
            found = self._branches(True) or []
        choices = (self._members(branch, is_top=True) for branch in _containers(found, "object"))
        if not (possible := [self._lark.rule(f'"" {choice}') for choice in choices if choice is not None]):
            raise self._inexpressible(self._lacking)
        return either(possible)

    def _value(self, schemas: Sequence[object]) -> str | None:
        """The rule for a value that fits all the schemas, or None if none does. Schemas may be recursive."""
        key = frozenset(json.dumps(schema) for schema in schemas if schema is not True)
        if key in self._values:
            self._reused.add(self._values[key])
            return self._values[key]
        self._values[key] = name = f"{self._prefix}_{len(self._values)}"
        if choices := list(filter(None, self._choices([json.loads(text) for text in sorted(key)]))):
            self._lark.add(name, either(choices))
            return name
        if name in self._reused:
            raise KTransformersError("no value fits a definition in it that refers to itself.")
        self._values[key] = None
        return None

    def _choices(self, schemas: list[object]) -> Iterator[str | None]:
        found = self._branches({"allOf": schemas})
        if found is None:
            yield None if self._is_strict else self._value([])
            return
        yield from _constants(found, spellings=(json.dumps, repr))
        numbers = [
            {"type": "number" if "number" in types else "integer", "allOf": [{}, *map(_number_conditions, branch)]}
            for branch, types in found
            if types & {"integer", "number"}
        ]
        yield self._json(numbers)
        yield from self._strings(_of_type(found, "string"))
        for branch in _containers(found, "array"):
            items = self._items(branch)
            yield None if items is None else f'"[" {items} "]"'
        for branch in _containers(found, "object"):
            members = self._members(branch, is_top=False)
            yield None if members is None else f'"{{" {members} "}}"'

    def _json(self, choices: list[dict[str, Any]]) -> str | None:
        """For numbers or strings. The whole schema has compiled, so an error means that no such value fits."""
        if not choices:
            return None
        conditions = [key for choice in choices for part in choice["allOf"] for key in part]
        if len(conditions) > 1 or "pattern" in conditions:  # any other one can be met
            trial = Lark({})
            try:
                is_possible(trial.source(trial.json({"anyOf": choices}, self._is_strict)))
            except KTransformersError:
                return None
        return self._lark.json({"anyOf": choices}, self._is_strict)

    def _strings(self, found: list[Branch]) -> Iterator[str | None]:
        if not self._tool_format.is_python:
            quote = self._tool_format.quote
            string = self._raw_string(found, [quote], quote)
            yield string and f"{self._lark.fixed(quote)} {string}"
            return
        parts: list[Branch] = [[string_conditions(part) | _enum(part) for part in branch] for branch in found]
        yield self._json([{"type": "string", "allOf": [{}, *branch]} for branch in parts])

        # Between single quotes, the conditions see the text as it is written. An escape only makes that longer.
        free = [branch for branch in parts if all(part.keys() <= {"maxLength"} for part in branch)]
        plain = [branch for branch in parts if branch not in free and all(map(_is_lexeme, branch))]
        texts = [self._raw_string(plain, ["'", "\\"], "'")]
        if free:
            lengths = either(" & ".join([ANY_TEXT, *self._conditions(branch)]) for branch in free)
            texts.append(self._lark.lexeme(f"({_WITH_ESCAPES} & {lengths}) {_APOSTROPHE}"))
        yield from (f"{_APOSTROPHE} {text}" for text in texts if text)

    def _items(self, branch: Branch) -> str | None:
        """What is between an array's brackets."""
        least = max((int(part.get("minItems", 0)) for part in branch), default=0)
        most = min((int(part["maxItems"]) for part in branch if "maxItems" in part), default=None)
        layouts = list(map(_item_schemas, branch))
        count = max([1, *(len(first) for first, _ in layouts)])  # of the items that are written one by one

        values: list[str] = []
        while len(values) <= count and len(values) != most:
            index = len(values)
            if value := self._value([first[index] if index < len(first) else rest for first, rest in layouts]):
                values.append(value)
            else:
                most = index
        if most is not None and most < least:
            return None
        expression = ""
        if len(values) > count:
            expression = f"({_COMMA} {values.pop()}){{{max(least - count, 0)},{'' if most is None else most - count}}}"
        for index, value in reversed(list(enumerate(values))):
            expression = self._lark.rule(f"{_COMMA * bool(index)} {value} {expression}") + "?" * (index >= least)
        return expression

    def _members(self, branch: Branch, is_top: bool) -> str | None:
        """What is between an object's brackets, or a call's."""
        if about_keys := _ABOUT_KEYS.intersection(key for part in branch for key in part):
            self._refuse_if_strict(repr(min(about_keys)))
        required = dict.fromkeys(key for part in branch for key in part.get("required", ()))
        keys = list(dict.fromkeys(key for part in branch for key in part.get("properties", ())) | required)
        if not self._tool_format.is_python:
            keys.sort(key=str.lower)  # Gemma's template shows them so, and writes them so

        members = []
        for key in keys:
            value = self._value([part.get("properties", {}).get(key, _other_values(part)) for part in branch])
            if value and (start := self._key(key, is_top)):
                members.append(_Members(f"({start} {value})", key in required))
            elif key in required:
                self._lacking = key
                return None
        if value := self._value(list(map(_other_values, branch))):
            other = self._lark.rule(f"{self._other_key(keys, is_top)} {value}")
            members.append(_Members(f"({other} ({_COMMA} {other})*)", is_required=False))
        if not members:
            return ""
        expression, is_required = self._joined(members)
        return expression + "?" * (not is_required)

    def _joined(self, members: Sequence[_Members]) -> _Members:
        """Joins halves, so that the grammar stays shallow however many keys are optional."""
        if len(members) == 1:
            return members[0]
        left, right = self._joined(members[: len(members) // 2]), self._joined(members[len(members) // 2 :])
        both = f"{left.expression} ({_COMMA} {right.expression}){'?' * (not right.is_required)}"
        body = both if left.is_required else either([both, right.expression])
        return _Members(self._lark.rule(body), left.is_required or right.is_required)

    def _key(self, key: str, is_top: bool) -> str | None:
        """The expression for a key and the sign after it. None if the format cannot write it."""
        if self._tool_format.is_python:
            if is_top:
                return f'{literal(key)} "="' if re.fullmatch(_PYTHON_KEY, key) else None
            return f"{either([literal(literal(key)), literal(repr(key))])} {_COLON}"
        if re.fullmatch(_GEMMA_KEY, key):
            return f"{literal(key)} {_COLON}"
        quoted = next(self._strings([[{"const": key}]]))
        return quoted and f"{quoted} {_COLON}"

    def _other_key(self, known: Collection[str], is_top: bool) -> str:
        def unknown(pattern: str) -> str:
            return f"(/{pattern}/ & ~{either(map(literal, known))})" if known else f"/{pattern}/"

        if not self._tool_format.is_python:
            return f"{self._lark.lexeme(unknown(_GEMMA_KEY))} {_COLON}"
        if is_top:
            return f'{self._lark.lexeme(unknown(_PYTHON_KEY))} "="'
        texts = {literal(quote): unknown(rf"[^{quote}\\\x00-\x1f]*") for quote in "'\""}
        return f"{self._lark.lexeme(either(f'{quote} {text} {quote}' for quote, text in texts.items()))} {_COLON}"


def _of_type(found: TypedBranches, kind: str) -> list[Branch]:
    return [branch for branch, types in found if kind in types]


def _listed(branch: Branch, kind: str) -> list[Any] | None:
    """The values of a type that every `const` and `enum` in the branch allows. None if it has neither."""
    lists = [values for part in branch if (values := values_of(part)) is not None]
    typed = [[value for value in values if json_type(value) == kind] for values in lists]
    return [value for value in typed[0] if all(value in others for others in typed[1:])] if typed else None


def _constants(found: TypedBranches, spellings: Sequence[Callable[[object], str]]) -> Iterator[str]:
    """The expressions for those of true, false and null that fit."""
    for value in (True, False, None):
        allowed = (_listed(branch, json_type(value)) for branch in _of_type(found, json_type(value)))
        if any(values is None or value in values for values in allowed):
            yield from (literal(spell(value)) for spell in spellings)


def _containers(found: TypedBranches, kind: str) -> Iterator[Branch]:
    """The branches for arrays or for objects. One that lists its values becomes a branch for each."""
    for branch in _of_type(found, kind):
        values = _listed(branch, kind)
        yield from [branch] if values is None else ([*branch, _exactly(value)] for value in values)


def _exactly(value: list[Any] | dict[str, Any]) -> Schema:
    if isinstance(value, list):
        return {"prefixItems": [{"const": item} for item in value], "items": False, "minItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}


def _item_schemas(part: Schema) -> tuple[list[object], object]:
    """The schemas of an array's first items, and that of the rest."""
    if isinstance(items := part.get("items", True), list):  # the spelling before 2020
        return items, part.get("additionalItems", True)
    return part.get("prefixItems", []), items


def _other_values(part: Schema) -> object:
    return True if "patternProperties" in part else part.get("additionalProperties", True)


def _number_conditions(part: Schema) -> Schema:
    return {key: value for key, value in part.items() if key in _ABOUT_NUMBERS}


def _enum(part: Schema) -> dict[str, Any]:
    return {} if (values := values_of(part)) is None else {"enum": values}


def _is_lexeme(part: Schema) -> bool:
    """Whether `_Arguments._conditions` can enforce all that it says of a string."""
    return "format" not in part and ("pattern" not in part or _search(part["pattern"]) is not None)


def _search(pattern: str) -> str | None:
    """Converts a schema's pattern, which may match anywhere, to a lexeme. None if it has flags or inner anchors."""
    if _FLAGS.search(pattern):
        return None
    choices = []
    for parts in _alternatives(pattern):
        before, parts = ("", parts[1:]) if parts[:1] == ["^"] else (ANY_TEXT, parts)
        after, parts = ("", parts[:-1]) if parts[-1:] == ["$"] else (ANY_TEXT, parts)
        if not _ANCHORS.isdisjoint(parts):
            return None
        choices.append(f"({before} /(?:{llguidance.regex_to_lark(''.join(parts), 'dw')})/ {after})")
    return either(choices)


def _alternatives(pattern: str) -> list[list[str]]:
    alternatives: list[list[str]] = [[]]
    depth = 0
    for atom in _ATOM.findall(pattern):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(atom)
    return alternatives


def _with_moved_references(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_with_moved_references, schema))
    if not isinstance(schema, Mapping):
        return schema
    moved = {key: _with_moved_references(value) for key, value in schema.items()}
    if isinstance(reference := moved.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = f"#/$defs/tool{reference[1:]}"
    if isinstance(moved.get("$id"), str):  # it would change what "#" means
        del moved["$id"]
    return moved
