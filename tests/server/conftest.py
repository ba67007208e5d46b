import copy
import json

import pytest
import torch

from tests.server.operators import FIRST_UNSAID, PHRASES
from tests.server.support import Server
from tests.support import tiny

KEY = "key-4711"
FRIEND = "https://friend.example"

# It iterates over a call's arguments, and opens the reasoning when asked to think.
TEMPLATE = r"""
{%- if tools %}{{ '<|start|>system\nCall these in <tool_call></tool_call> tags:' }}
    {%- for tool in tools %}{{ ' ' + tool.function.name }}{% endfor %}{{ '<|end|>\n' }}
{%- endif %}
{%- if reasoning_effort is defined %}{{ 'Effort: ' + reasoning_effort + '\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": {' }}
        {%- for name, value in call.function.arguments.items() %}
            {{- name | tojson + ': ' + value | tojson + ('' if loop.last else ', ') }}
        {%- endfor %}
        {{- '}}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|start|>assistant\n' }}
    {%- if enable_thinking is defined %}{{ '<think>\n' if enable_thinking else '<think></think>' }}{% endif %}
{%- endif %}
""".strip()

RULES = """
- match: {{class: torch.nn.Embedding}}
  replace: {{class: tests.server.operators.Traps, kwargs: {{folder: '{folder}'}}}}
- match: {{name: 'lm_head$'}}
  replace: {{class: tests.server.operators.Script, kwargs: {{folder: '{folder}'}}}}
- match: {{name: 'self_attn$'}}
  replace: {{class: tests.server.operators.HalvedAttention}}
- match: {{class: ktransformers.operators.experts.StockExperts}}
  replace: {{class: ktransformers.operators.experts.KTransformersExperts}}
"""


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning"))  # OpenAI's /v1/completions


@pytest.fixture(autouse=True)
def one_thread(same_start):
    """Idle OpenMP threads spin, which would starve the server."""
    torch.set_num_threads(1)


@pytest.fixture(scope="package")
def plain(moe, tmp_path_factory):
    """The tiny Qwen3-MoE, in fp32 throughout, with every default."""
    with Server(tmp_path_factory.mktemp("plain"), moe.folder, "--no-fuse") as server:
        yield server


@pytest.fixture(scope="package")
def thinker(tmp_path_factory):
    saved = tiny.saved("qwen3_moe", tmp_path_factory.mktemp("thinker"), with_tokenizer=True)
    (saved.folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = json.loads((path := saved.folder / "tokenizer.json").read_text())
    for text, token in PHRASES.items():
        del tokenizer["model"]["vocab"][f"<{token}>"]
        tokenizer["model"]["vocab"]["".join(tiny.tokenizer().tokenize(text))] = token
    path.write_text(json.dumps(tokenizer))
    return saved


@pytest.fixture(scope="package")
def steered_stock(thinker):
    """What the operators make of it."""
    stock = copy.deepcopy(thinker.stock)
    for layer in stock.model.layers:
        layer.self_attn.o_proj.weight.data /= 2
    stock.lm_head.register_forward_hook(
        lambda _, __, logits: logits.index_fill(-1, torch.arange(FIRST_UNSAID, 300), -torch.inf)
    )
    return stock


def steered_server(thinker, folder, *flags, **options):
    (folder / "rules.yaml").write_text(RULES.format(folder=folder))
    flags = ["--rules", folder / "rules.yaml", "--speculation", "off", *flags]  # a script says one token in each pass
    return Server(folder, thinker.folder, *flags, **options)


@pytest.fixture(scope="package")
def _steered(thinker, tmp_path_factory):
    flags = ["--served-model-name", "maker/tiny", "--allow-origin", FRIEND, "--chunk-size", 256]
    with steered_server(thinker, tmp_path_factory.mktemp("steered"), *flags, key=KEY) as server:
        yield server


@pytest.fixture
def steered(_steered):
    """A server with the operators of operators.py, a key and an allowed origin."""
    yield _steered
    (_steered.folder / "script").unlink(missing_ok=True)
