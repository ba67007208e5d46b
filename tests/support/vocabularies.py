"""Small vocabularies in GGUF files, and text that is hard to tokenize."""

import json
import random
from functools import cache

import gguf
from gguf import TokenType
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

TEXTS = [
    "Hello world, it's THEY'RE we'Ll camelCase HTTPServer snake_case a/b//\n/c",
    "  two   spaces\t\ttabs \n\n  \r\n\rlines  ",
    "1 12 123 1234 1234567 3.14159 x² ½ ٣٤٥٦ ($5+<=>^~|`)",
    "Grüße, naïve re\u0301sume\u0301 привет мир γειά",
    "我想在apple工作1314151天\uff5e。こんにちはカタカナ 안녕하세요",
    "नमस्ते दुनिया สวัสดี مرحبا",
    "🦙😶\u200d🌫️ ...!!! ''' \"q\" \u2018q\u2019 \u00a0\u3000 \x01",
]


def shuffled_texts(count, texts=TEXTS):
    """Pieces of the texts in any order, which puts every kind of character next to every other."""
    whole, generator = "".join(texts), random.Random(0)
    starts = [[generator.randrange(len(whole)) for _ in range(8)] for _ in range(count)]
    return texts + ["".join(whole[start : start + generator.randint(1, 6)] for start in row) for row in starts]


def write(path, values, tensors=()):
    """Keys without a dot get the prefix `tokenizer.ggml`. None leaves a key out."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.kv_data[0].clear()
    values = {"general.architecture": "llama"} | values
    for key, value in values.items():
        if value is not None:
            key = key if "." in key else f"tokenizer.ggml.{key}"
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int and value >= 0 else kind)
    for tensor in tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def rewrite(source, path, changes):
    """A copy of a GGUF file with other metadata."""
    reader = gguf.GGUFReader(source)
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return write(path, values | changes, reader.tensors)


@cache
def trained():
    """Trained on whole lines, so that its tokens would span a missed boundary between words."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=alphabet, max_token_length=12, show_progress=False)
    backend.train_from_iterator(shuffled_texts(2000), trainer)
    model = json.loads(backend.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [" ".join(pair) for pair in model["merges"]]


def byte_level(pre="qwen2", added=(), **values):
    """Ends with the control tokens <bos> and <eos>, the user-defined <think>, and the (text, type) pairs `added`."""
    tokens, merges = trained()
    tokens = [*tokens, "Unmerged"]  # reachable only if merges are ignored
    added = [("<bos>", TokenType.CONTROL), ("<eos>", TokenType.CONTROL), ("<think>", TokenType.USER_DEFINED), *added]
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens + [text for text, _ in added],
        "token_type": [int(TokenType.NORMAL)] * len(tokens) + [int(kind) for _, kind in added],
        "merges": merges,
        "bos_token_id": len(tokens),
        "eos_token_id": len(tokens) + 1,
    } | values


PIECES = ["▁a", "bc", "ab", "▁ab", "▁abc", "a", "b", "c", "▁", "\ufffd"]
SPACES = ["▁▁", "▁▁▁▁", "▁▁▁"]


def sentencepiece(**values):
    """Laid out like Llama's: runs of spaces come early, and share the lowest score."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *SPACES, *PIECES, "[INST]"]
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256]
    types += [TokenType.NORMAL] * len(SPACES + PIECES) + [TokenType.USER_DEFINED]
    scores = [0.0] * 259 + [-1e9] * len(SPACES) + [-float(rank) for rank in range(len(PIECES))] + [0.0]
    return {"model": "llama", "tokens": tokens, "scores": scores, "token_type": list(map(int, types))} | values


def gemma4(**values):
    """SentencePiece's tokens, with merges that disagree with their scores."""
    return sentencepiece(model="gemma4", merges=["b c", "a b", "▁ ▁"], bos_token_id=1, eos_token_id=2) | values
