"""Small templates shaped like the real ones, and their tokenizers. They share nothing with `tool_formats.py`."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import json
import re
from dataclasses import dataclass, field
from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from ktransformers.chat.messages import ArgumentsDelta, Chat, ContentDelta, Message, ReasoningDelta, Tool, ToolCallStart
from ktransformers.chat.processor import ChatProcessor

TOOL_LIST = "{% if tools %}[tools]{{ tools | tojson }}{% endif %}"
JSON_ARGUMENTS = "{{ f.arguments | tojson }}"
BARE = "{{ v if v is string else v | tojson }}"


def template(calls, call, tools=TOOL_LIST):
    """`calls` holds the word CALLS, where the loop over them goes."""
    loop = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
    source = (
        "{{ bos_token }}" + tools + "{% for m in messages %}[{{ m.role }}]"
        "{% if m.role == 'tool' %}{{ m.name }}|{{ m.tool_call_id }}|{% endif %}"
        "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + calls.replace("CALLS", loop) + "{% endif %}{{ eos_token }}{% endfor %}"
        "[assistant]{{ opening }}"
    )
    return source.replace("%}\n", "%}{{ '\\n' }}")  # or Jinja would trim it


def each(parameter):
    return "{% for k, v in f.arguments.items() %}" + parameter + "{% endfor %}"


def dsml(block):
    parameter = (
        '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">' + BARE + "</｜DSML｜parameter>\n"
    )
    call = '<｜DSML｜invoke name="{{ f.name }}">\n' + each(parameter) + "</｜DSML｜invoke>\n"
    return template(f"<｜DSML｜{block}>\nCALLS</｜DSML｜{block}>", call)


GEMMA_LITERAL = (
    "{% macro literal(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, item in v | dictsort %}{{ ',' * (not loop.first) }}{{ k }}:{{ literal(item) }}{% endfor %}}"
    "{% elif v is sequence %}[{% for item in v %}{{ ',' * (not loop.first) }}{{ literal(item) }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
NS = "]<]minimax[>["
ELEMENTS = (
    "{% macro elements(v) %}{% if v is mapping %}{% for k, item in v.items() if item is not none %}"
    "NS<{{ k }}>{{ elements(item) }}NS</{{ k }}>{% endfor %}{% elif v is string %}{{ v }}{% elif v is sequence %}"
    "{% for item in v %}NS<item>{{ elements(item) }}NS</item>{% endfor %}"
    "{% elif v is not none %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
COMMA = '{{ "" if loop.first else ", " }}'
JSON_CALL = '{"name": "{{ f.name }}", "arguments": ' + JSON_ARGUMENTS + "}"
NEWLINE = "{% if m.content or not loop.first %}\n{% endif %}"
TEMPLATES = {
    "hermes": template(
        "CALLS",
        NEWLINE + '<tool_call>\n{"name": "{{ f.name }}", "arguments": '
        "{{ f.arguments if f.arguments is string else f.arguments | tojson }}}\n</tool_call>",
    ),
    "granite": "{# <|start_of_role|> #}" + template("<|tool_call|>[CALLS]", COMMA + JSON_CALL),
    "qwen-xml": template(
        "CALLS",
        NEWLINE
        + "<tool_call>\n<function={{ f.name }}>\n"
        + each("<parameter={{ k }}>\n" + BARE + "\n</parameter>\n")
        + "</function>\n</tool_call>",
    ),
    "glm-4.5": template(
        "CALLS",
        NEWLINE
        + "<tool_call>{{ f.name }}\n"
        + each("<arg_key>{{ k }}</arg_key>\n<arg_value>" + BARE + "</arg_value>\n")
        + "</tool_call>",
    ),
    "glm-4.7": template(
        "CALLS",
        "<tool_call>{{ f.name }}"
        + each("<arg_key>{{ k }}</arg_key><arg_value>" + BARE + "</arg_value>")
        + "</tool_call>",
    ),
    "kimi": template(
        "<|tool_calls_section_begin|>CALLS<|tool_calls_section_end|>",
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + JSON_ARGUMENTS + "<|tool_call_end|>",
    ),
    "minimax": template(
        "<minimax:tool_call>\nCALLS</minimax:tool_call>",
        '<invoke name="{{ f.name }}">\n' + each('<parameter name="{{ k }}">' + BARE + "</parameter>\n") + "</invoke>\n",
    ),
    "deepseek-v3": template(
        "<｜tool▁calls▁begin｜>CALLS<｜tool▁calls▁end｜>",
        "{% if not loop.first %}\n{% endif %}<｜tool▁call▁begin｜>{{ c.type }}<｜tool▁sep｜>{{ f.name }}\n"
        "```json\n{{ '' + f.arguments }}\n```<｜tool▁call▁end｜>",
        tools="",
    ),
    "deepseek-v3.1": template(
        "<｜tool▁calls▁begin｜>CALLS<｜tool▁calls▁end｜>",
        "<｜tool▁call▁begin｜>{{ f.name + '<｜tool▁sep｜>' + f.arguments }}<｜tool▁call▁end｜>",
        tools="",
    ),
    "deepseek-v3.2": dsml("function_calls"),
    "deepseek-v4": dsml("tool_calls"),
    "harmony": (
        "{{ bos_token }}{% for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }}{% endfor %}"
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        "{% if m.content and m.thinking %}{{ raise_exception('not both') }}{% endif %}"
        "{% if m.content %}<|start|>assistant<|channel|>analysis<|message|>{{ m.content }}<|end|>{% endif %}"
        "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"
        "<|call|>{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}"
        "{% elif m.role != 'system' or loop.first %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}"
        "{% endfor %}<|start|>assistant"
    ),
    "mimo": template(
        "CALLS",
        "<tool_call>\n<function={{ f.name }}>\n"
        + each("<parameter={{ k }}>" + BARE + "</parameter>\n")
        + "</function>\n</tool_call>",
    ),
    "mimo-2.6": template(
        "CALLS",
        "<tool_call><function={{ f.name }}>"
        + each("<parameter={{ k }}>" + BARE + "</parameter>")
        + "</function></tool_call>",
    ),
    "nemotron": template("<TOOLCALL>[CALLS]</TOOLCALL>", COMMA + JSON_CALL),
    "gemma": GEMMA_LITERAL + template("CALLS", "<|tool_call>call:{{ f.name }}{{ literal(f.arguments) }}<tool_call|>"),
    # Jinja prints the items of a list as Python's repr does.
    "lfm": template(
        "<|tool_call_start|>[CALLS]<|tool_call_end|>",
        COMMA + "{{ f.name }}(" + each(COMMA + "{{ k }}={{ ([v] | string)[1:-1] }}") + ")",
    ),
    "minimax-m3": (
        ELEMENTS
        + template(
            "NS<tool_call>\nCALLSNS</tool_call>",
            'NS<invoke name="{{ f.name }}">{{ elements(f.arguments) }}NS</invoke>\n',
        )
    ).replace("NS<", f"{NS}<"),
}
TAGGED = [name for name in TEMPLATES if name != "harmony"]
BARE_VALUES = ["qwen-xml", "glm-4.5", "glm-4.7", "minimax", "mimo", "minimax-m3"]  # typed by the tool's schema
STYLES = ["special", "added", "plain"]  # of the markers' tokens
MARKER = re.compile(
    r"</?(?:think|tool_call|arg_key|arg_value|minimax:tool_call|TOOLCALL)>|<\|[a-z_\"]+\|>|<｜tool[^>]+>|｜DSML｜"
    r"|<\|tool_call>|<tool_call\|>|\]<\]minimax\[>\[",
)

WEATHER = Tool(
    "weather",
    "Tells the weather",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "zip": {"type": "string"},
            "days": {"type": "integer"},
            "metric": {"type": "boolean"},
            "hours": {"type": "array", "items": {"type": "object"}},
        },
        "required": ["city"],
    },
)
TOOLS = (WEATHER, Tool("weather_now"))
ARGUMENTS = {"city": ' Zürich 🌍\n"a\\b" {<c>\n', "zip": "8001", "days": 3, "metric": True, "hours": [{"at": "]}"}]}
QUESTION = (Message("user", "Weather?"),)


@cache
def _trained():
    """On whole templates, so that tokens span the edges of markers."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, max_token_length=6, show_progress=False)
    backend.train_from_iterator([*TEMPLATES.values(), *[json.dumps(ARGUMENTS)] * 9], trainer)
    return backend.to_str()


def tokenizer_for(source, style="special"):
    backend = Tokenizer.from_str(_trained())
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=source, bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )
    markers = set(MARKER.findall(str(source)))
    if "<|channel|>" in markers:  # gpt-oss has no other spelling for them
        markers |= {"<|return|>", "<|constrain|>"}
    elif style == "plain":
        return tokenizer
    tokenizer.add_tokens([AddedToken(marker, special=style == "special") for marker in sorted(markers)])
    return tokenizer


@dataclass
class ParsedOutput:
    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # of (name, the arguments' text)

    @classmethod
    def of(cls, deltas):
        answer = cls()
        for delta in deltas:
            match delta:
                case ContentDelta(text) if text:
                    answer.content += text
                case ReasoningDelta(text) if text:
                    answer.reasoning += text
                case ToolCallStart(index, _, name) if index == len(answer.calls):
                    answer.calls.append((name, ""))
                case ArgumentsDelta(index, text) if text and index == len(answer.calls) - 1:
                    answer.calls[index] = (answer.calls[index][0], answer.calls[index][1] + text)
                case _:
                    raise AssertionError(f"{delta} is empty or out of order")
        return answer

    @property
    def decoded(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


class FakeModel:
    def __init__(self, tokenizer, vocab_size=None):
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size or len(tokenizer)
        self.processor = ChatProcessor(tokenizer, [tokenizer.eos_token_id], self.vocab_size)

    def prompt(self, messages=QUESTION, tools=TOOLS, **fields):
        return self.processor.chat_prompt(Chat(messages, tools, **fields))

    def rendered(self, messages=QUESTION, **fields):
        return self.tokenizer.decode(self.prompt(messages, **fields).ids)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def output_for(self, content="", calls=(), reasoning=None):
        """What the model writes for this message, according to its template alone."""
        is_text = "+ f.arguments" in self.tokenizer.chat_template
        tool_calls = [
            {
                "id": f"functions.{name}:{number}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(value, ensure_ascii=False) if is_text else value},
            }
            for number, (name, value) in enumerate(calls)
        ]
        message = {"role": "assistant", "content": content, "tool_calls": tool_calls}
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
        text = self.tokenizer.apply_chat_template([message], tokenize=False)
        return re.fullmatch(r"(?s)<s>(?:\[assistant]|<\|start\|>assistant)(.*)(</s>|<\|call\|>|<\|end\|>).*", text)[1]

    def parse(self, text, **fields):
        """The answer, which must be the same whether the text comes in its usual tokens or in the smallest."""
        prompt = self.prompt(**fields)
        parts = re.split("(</?s>|<pad>)", text) if fields.get("tools", TOOLS) else MARKER_OR_TEXT.findall(text)
        smallest = [token for part in parts for token in self._spell(part)]
        usual, spelled = read(prompt, self.encode(text)), read(prompt, smallest)
        assert usual == spelled
        return usual

    def _spell(self, text):
        if text in self.tokenizer.get_added_vocab():
            return self.encode(text)
        return [self._byte_tokens[byte] for byte in text.encode()]

    @property
    def _byte_tokens(self):
        return _byte_tokens(self.processor)


MARKER_OR_TEXT = re.compile(f"(?s){MARKER.pattern}|</?s>|<pad>|.")


@cache
def _byte_tokens(processor):
    return {processor.token_bytes(token)[0]: token for token in range(256)}


@cache
def fake_model(name, style="special"):
    return FakeModel(tokenizer_for(TEMPLATES[name], style))


def read(prompt, tokens):
    detokenizer, deltas = prompt.new_detokenizer(), []
    for token in tokens:
        deltas += detokenizer.feed(token)
        if detokenizer.is_stopped:
            break
    return ParsedOutput.of(deltas + detokenizer.finish())
