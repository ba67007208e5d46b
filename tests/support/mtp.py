"""Tiny checkpoints with an MTP head under its maker's names. The head is transformers' own `MtpLayer`."""

import copy
import json
import re
from functools import cache

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from ktransformers import load_config, optimize_and_load_gguf
from ktransformers.compat import CACHE_KEYWORD
from ktransformers.speculation.proposer import DraftRequest
from ktransformers.speculation.proposer_cache import ProposerCache
from ktransformers.speculation.speculator import Speculator
from tests.support import families, tiny

CASES = ("deepseek_v3", "glm4_moe", "glm4_moe_lite", "qwen3_next", "qwen3_5_moe_text", "qwen3_5_text")

# From `MtpLayer`'s names to the released checkpoints', for a model of three layers.
_DEEPSEEK = {"mtp_block": "", "enorm": "enorm.", "hnorm": "hnorm.", "eh_proj": "eh_proj."}
_DEEPSEEK = {part: f"model.layers.3.{name}" for part, name in (_DEEPSEEK | {"post_norm": "shared_head.norm."}).items()}
_QWEN = {
    "mtp_block": "mtp.layers.0.",
    "enorm": "mtp.pre_fc_norm_embedding.",
    "hnorm": "mtp.pre_fc_norm_hidden.",
    "eh_proj": "mtp.fc.",
    "post_norm": "mtp.norm.",
}


class Published:
    """`head` has the head's tensors, which tests may change before they `save` it with the model's."""

    def __init__(self, case, stacked=False, with_own_ends=False):
        self.stock, self.layer = families.stock(case), copy.deepcopy(_reference_layer(case))
        self.embedding, self.output = self.stock.model.embed_tokens.weight, self.stock.lm_head.weight
        self.is_qwen, self.head = case.startswith("qwen"), {}
        self.config = {"mtp_num_hidden_layers" if self.is_qwen else "num_nextn_predict_layers": 1}
        for name, tensor in self.layer.state_dict().items():  # views, so a change in place reaches the reference
            part, _, rest = name.partition(".")
            name = (_QWEN if self.is_qwen else _DEEPSEEK)[part] + rest
            self.head |= {name: tensor} if stacked or ".experts." not in name else separate(name, tensor)
        if with_own_ends:
            self.embedding, self.output = (each.detach().roll(1, 1) for each in (self.embedding, self.output))
            self.head["model.layers.3.embed_tokens.weight"] = self.embedding
            self.head["model.layers.3.shared_head.head.weight"] = self.output

    def quantize(self, writer, pattern=r"_proj(_with_mqa)?\.weight$"):
        """The reference gets the values that the codes stand for."""
        for name in [name for name in self.head if re.search(pattern, name)]:
            parts, values = writer(weight := self.head.pop(name))
            weight.copy_(values)
            self.head |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
        self.config["quantization_config"] = writer.config

    def save(self, folder, head_file="model.safetensors"):
        self.stock.save_pretrained(folder)
        self.save_tokenizer(folder)
        config = json.loads((folder / "config.json").read_text())
        config.pop("num_mtp_layers", None)
        (folder / "config.json").write_text(json.dumps(config | self.config))
        tensors = load_file(folder / head_file) if (folder / head_file).exists() else {}
        save_file({name: each.contiguous().clone() for name, each in (tensors | self.head).items()}, folder / head_file)
        return folder

    def save_tokenizer(self, folder):
        tokenizer = tiny.tokenizer()
        tokenizer.unk_token = tokenizer.pad_token  # or Qwen's tokenizer class would add one
        tokenizer.save_pretrained(folder)
        (folder / "merges.txt").write_text("a b\n")  # llama.cpp loads no vocabulary without one

    @torch.no_grad()
    def hidden_states(self, tokens):
        """The stock model's, after its final norm."""
        return self.stock.model(torch.tensor([tokens])).last_hidden_state[0]

    @torch.no_grad()
    def run_head(self, tokens, hidden):
        """Its states and logits for the tokens from the second on. `hidden` has the state from before each."""
        embeddings, positions = self.embedding[tokens[1:]][None], torch.arange(1, len(tokens))[None]
        rope_positions = positions.expand(3, 1, -1) if "qwen3_5" in self.stock.config.model_type else positions
        tables = self.stock.model.rotary_emb(embeddings, rope_positions)
        mask = torch.full((1, 1, len(hidden), len(hidden)), -torch.inf).triu(1)
        states = self.layer(embeddings, hidden[None], tables, mask, positions, **{CACHE_KEYWORD: None})[0]
        return states, states @ self.output.T

    def draft_logits(self, tokens, count, hidden=None):
        """Of a greedy chain of drafts. Each is computed afresh, with no cache."""
        hidden, rows = self.hidden_states(tokens[:-1]) if hidden is None else hidden, []
        for _ in range(count):
            states, logits = self.run_head(tokens, hidden)
            rows.append(logits[-1])
            tokens, hidden = [*tokens, int(logits[-1].argmax())], torch.cat([hidden, states[-1:]])
        return torch.stack(rows)


@cache
def _reference_layer(case):
    stock = families.stock(case)
    index = 1 if case.startswith("qwen") else 2  # of a layer with attention and experts
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        layer = MtpLayer(stock.config, type(stock.model.layers[index]), type(stock.model.norm), index).eval()
        for name, tensor in layer.state_dict().items():
            if tensor.ndim == 1:
                tensor.copy_((0 if name.endswith("bias") else tensor) + 0.2 * torch.randn_like(tensor))
            else:
                tensor.normal_(std=tensor.shape[-1] ** -0.5)
    return layer


def separate(name, stacked):
    stem, _, kind = name.rpartition(".")
    parts = zip(kind.split("_")[:-1], stacked.chunk(kind.count("_"), 1), strict=True)
    return {f"{stem}.{index}.{part}_proj.weight": each for part, experts in parts for index, each in enumerate(experts)}


def load(source, rules=None, **options):
    options = {"threads": 1, "speculation": "mtp"} | options
    return optimize_and_load_gguf(tiny.empty(load_config(source)), rules, source, **options)


def record_passes(model):
    """A list that gets a sequence's new rows and their logits, for each of the head's predictions."""
    proposer, passes = model.speculation.proposer, []
    predict, proposer.min_probability = proposer._predict, 0  # a random head is sure of nothing

    def recording(sequences, vocab_size):
        hidden, logits = predict(sequences, vocab_size)
        passes.extend((rows, torch.tensor(own)) for rows, own in zip(sequences, logits, strict=True))
        return hidden, logits

    proposer._predict = recording
    return passes


class Rehearsal:
    """Makes a model draft three tokens at each step, of which from none to all are accepted in turn.

    The head runs as ever, and its first logits of each draft are kept. Then the draft is replaced from `texts`.
    """

    def __init__(self, model, texts, monkeypatch):
        self.texts, self.first_logits, self.accepted = texts, [], 0
        self._passes, self._asked = record_passes(model), []
        self._propose, model.speculation.proposer.propose = model.speculation.proposer.propose, self._replace
        monkeypatch.setattr(Speculator, "plan", self._plan)

    def _plan(self, most, most_in_all=64):
        lengths = {state: min(3, longest, most_in_all // len(most)) for state, longest in most.items()}
        for state in most:
            state.draft, state.uses_proposer = [], True
        self._asked = [list(state.tokens) for state in most if lengths[state]]
        return {state: length for state, length in lengths.items() if length}

    def _replace(self, requests):
        self._passes.clear()
        drafts = self._propose(requests)
        for index, tokens in enumerate(self._asked if requests[0].count else ()):
            self.first_logits.append((tokens, self._passes[index][1]))
            true = next(text for text in self.texts if text[: len(tokens)] == tokens)[len(tokens) :]
            right = min(len(self.first_logits) % 4, len(drafts[index]))
            drafts[index][:right], self.accepted = true[:right], self.accepted + right
        return drafts

    def errors(self, published):
        """Of each of those logits, against the reference on the stock model's states of the whole text."""
        expected = (published.draft_logits(tokens, 1)[0] for tokens, _ in self.first_logits)
        actual = (logits for _, logits in self.first_logits)
        return tiny.relative_errors(torch.stack([*actual]), torch.stack([*expected]))


def greedy_text(stock, tokens, count):
    ids = torch.tensor([tokens])
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return stock.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0].tolist()


def empty_cache(model, tokens=256):
    cache = ProposerCache.private(model.speculation.proposer.cache_specs)
    return cache.request([0], 0, tokens).cache


def request(cache, tokens, hidden, start, count):
    """For the tokens from `start` on. `hidden` are the model's states of all tokens but the last."""
    return DraftRequest(cache, start, tokens[start:], torch.nn.functional.pad(hidden, (0, 0, 1, 0))[start:], count)


def draft_logits(model, tokens, hidden, count):
    """Of one chain, from an empty cache."""
    passes = record_passes(model)
    [draft] = model.speculation.proposer.propose([request(empty_cache(model), tokens, hidden, 0, count)])
    logits = torch.stack([own for _, own in passes])
    assert draft == logits.argmax(-1).tolist()
    return logits
