"""DeepSeek-V3.2 and V4 from a lone GGUF that has no chat template, in every protocol and in `chat`."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import json
import subprocess
import sys

import pytest

from ktransformers import load_tokenizer
from tests.server.clients import anthropic_client, ollama_client
from tests.server.support import HELLO, Server
from tests.server.test_tools import CITIES, FUNCTIONS, SCHEMA, TOOLS, calls
from tests.support import families, tiny

pytestmark = pytest.mark.full

BLOCKS = {"deepseek_v32": "function_calls", "deepseek_v4": "tool_calls"}
SAID = (
    'Hm.</think>Look.\n\n<｜DSML｜{block}>\n<｜DSML｜invoke name="weather">\n'
    '<｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜{block}>'
)
RULES = """
- match: {{name: 'lm_head$'}}
  replace: {{class: tests.server.operators.Script, kwargs: {{folder: '{folder}'}}}}
- match: {{class: ktransformers.operators.experts.StockExperts}}
  replace: {{class: ktransformers.operators.experts.KTransformersExperts}}
"""


@pytest.fixture(scope="module", params=BLOCKS)
def path(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("deepseek") / f"{request.param}.gguf"
    families.contents(tiny.stock(families.config(request.param, max_position_embeddings=4096))).write(path)
    return path


def test_a_random_model_is_made_to_call_a_tool_and_reads_its_result(path, tmp_path):
    with Server(tmp_path, path) as server:
        first = server.chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=False, temperature=0)
        [(_, arguments)], message = calls(first.choices[0]), first.choices[0].message
        assert arguments in CITIES
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sun"}
        second = server.chat([*HELLO, message, result], tools=TOOLS, max_tokens=2)
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens // 64 * 64  # whole blocks

        shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}
        off = {"chat_template_kwargs": {"thinking": False}}  # which wins over the effort
        answer = server.chat(response_format=shape, temperature=0, reasoning_effort="low", extra=off)
        assert json.loads(answer.choices[0].message.content) in CITIES
        ids = load_tokenizer(path).apply_chat_template(HELLO, add_generation_prompt=True, response_format=SCHEMA)
        assert answer.usage.prompt_tokens == len(ids.input_ids)


def test_reasoning_and_calls_reach_every_protocol(path, tmp_path):
    tokenizer = load_tokenizer(path)
    said = " " * 16 + SAID.format(block=BLOCKS[path.stem])  # each chunk of the prompt uses up one of its tokens
    script = [*tokenizer.encode(said, add_special_tokens=False), tokenizer.eos_token_id]

    def chat_completions():
        [choice] = server.streamed_chat(tools=TOOLS, reasoning_effort="low").choices
        return choice.message.reasoning_content, choice.message.content, *calls(choice)[0]

    def responses():
        tools = [{"type": "function", "strict": True, **function} for function in FUNCTIONS]
        answer = server.client.responses.create(model="any", input="Hi", tools=tools, reasoning={"effort": "low"})
        thought, _, call = answer.output
        return thought.content[0].text, answer.output_text, call.name, json.loads(call.arguments)

    def messages():
        options = {"tools": [{"name": "weather", "input_schema": SCHEMA}], "thinking": {"type": "adaptive"}}
        answer = anthropic_client(server).messages.create(model="any", messages=HELLO, max_tokens=999, **options)
        thought, text, call = answer.content
        return thought.thinking, text.text, call.name, call.input

    def ollama():
        message = ollama_client(server).chat("any", HELLO, tools=TOOLS, think=True).message
        function = message.tool_calls[0].function
        return message.thinking, message.content, function.name, function.arguments

    (tmp_path / "rules.yaml").write_text(RULES.format(folder=tmp_path))
    with Server(tmp_path, path, "--rules", tmp_path / "rules.yaml", "--speculation", "off") as server:
        for ask in (chat_completions, responses, messages, ollama):
            (tmp_path / "script").write_text(json.dumps(script))
            assert ask() == ("Hm.", "Look.", "weather", CITIES[0]), ask


def test_the_chat_command_shows_the_reasoning(path):
    flags = ["--threads=1", "--prompt=Hi", "--max-new-tokens=9", '--chat-template-kwargs={"thinking": true}']
    command = [sys.executable, "-m", "ktransformers", "chat", path, "--temperature=0", *flags]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("<think>\n")
