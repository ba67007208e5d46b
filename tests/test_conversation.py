import json
import shutil

import pytest
import torch

from ktransformers import KTransformersError, load
from ktransformers.engine.conversation import Conversation
from ktransformers.engine.detokenizer import Detokenizer
from tests.support import tiny


def start(saved, **options):
    return Conversation(*load(saved.folder), **{"max_new_tokens": 12, "chunk_size": 512} | options)


def ignore(text):
    pass


def cold_answer(saved, messages):
    tokenizer = tiny.tokenizer()
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
    return tokenizer.decode(saved.stock.generate(ids, max_new_tokens=12)[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("chunk_size", [1, 7, 512])
@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("qwen3_moe", {}), ("gpt_oss", {"sliding_window": 8}), ("qwen3_next", {}), ("jamba", {}), ("minimax", {})],
)
def test_each_turn_matches_a_cold_stock_run(model_type, overrides, chunk_size, tmp_path):
    saved = tiny.saved(model_type, tmp_path, with_tokenizer=True, **overrides)
    chat = start(saved, chunk_size=chunk_size)
    for turn, message in enumerate(["Hello", "Grüße 🌍", "More"]):
        pieces = []
        reply = chat.reply(message, pieces.append)
        assert "".join(pieces) == reply.text == cold_answer(saved, chat.messages[:-1])
        if model_type == "qwen3_moe":
            assert reply.cached_tokens >= 20 * turn
    assert len(chat.messages) == 6


def test_stopping_keeps_the_start_of_the_answer_and_the_cache(moe):
    chat = start(moe)
    hook = chat.model.register_forward_hook(lambda *_: chat.stop())
    reply = chat.reply("Hello", ignore)
    hook.remove()
    assert (reply.ended_by, reply.new_tokens) == ("user", 1)
    reply = chat.reply("Again", ignore)
    assert reply.cached_tokens
    assert (reply.ended_by, reply.text) == ("length", cold_answer(moe, chat.messages[:-1]))


def test_an_interrupt_between_two_layers_leaves_no_trace(moe):
    def interrupt(*_):
        raise KeyboardInterrupt

    chat = start(moe)
    chat.reply("Hello", ignore)
    hook = chat.model.model.layers[1].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        chat.reply("Lost", ignore)
    hook.remove()
    assert len(chat.messages) == 2
    assert chat.reply("Again", ignore).text == cold_answer(moe, chat.messages[:-1])


def test_the_context_is_a_limit(moe):
    chat = start(moe)
    with pytest.raises(KTransformersError, match="619 tokens, and the model's context holds 512"):
        chat.reply("x" * 600, ignore)
    assert chat.reply("x" * 490, ignore).new_tokens == 3


def test_force_think_opens_the_answer(moe):
    plain, thinking = (start(moe, force_think=flag).reply("Hello", ignore) for flag in (False, True))
    assert thinking.text.startswith("<think>\n")
    assert thinking.prompt_tokens == plain.prompt_tokens + len("<think>\n")


def test_text_streams_without_waiting_for_a_space_and_never_splits_a_character():
    tokenizer = tiny.tokenizer()
    detokenizer, text = Detokenizer(tokenizer), "สวัสดี🌍x"
    pieces = [detokenizer.feed(token) for token in tokenizer.encode(text + "é")[:-1]]
    assert [piece for piece in pieces if piece] == list(text)
    assert detokenizer.finish() == "\ufffd"


def test_stop_strings_and_a_temperature_of_zero_in_the_checkpoint(moe, tmp_path):
    expected = cold_answer(moe, [{"role": "user", "content": "Hello"}])
    stop = next(character for character in expected if character.isascii())
    folder = shutil.copytree(moe.folder, tmp_path / "model")
    defaults = {"do_sample": True, "temperature": 0.0, "stop_strings": [stop]}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    reply = start(tiny.Saved(moe.stock, folder)).reply("Hello", ignore)
    assert (reply.ended_by, expected.startswith(reply.text), stop in reply.text) == ("model", True, True)


def test_gpt_oss_reasoning_is_marked_and_stays_out_of_the_history(tmp_path):
    saved = tiny.saved("gpt_oss", tmp_path, vocab_size=320, eos_token_id=302)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<|channel|>", "<|message|>", "<|return|>"], special_tokens=True)
    tokenizer.chat_template += "{# <|channel|> #}"
    tokenizer.save_pretrained(tmp_path)
    chat = start(saved, max_new_tokens=100)
    said = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hi!<|return|>"
    script = iter(tokenizer.encode(said))
    chat.model.lm_head.register_forward_hook(
        lambda _, __, logits: logits.index_fill(-1, torch.tensor(next(script)), 99)
    )
    assert chat.reply("Hello", ignore).text == "<think>\nHm.\n</think>\n\nHi!"
    assert chat.messages[-1]["content"] == "Hi!"
