import json
import shutil

import pytest
import torch

from ktransformers import KTransformersError, load
from ktransformers.chat.conversation import Conversation
from ktransformers.chat.messages import Message
from ktransformers.engine.defaults import RequestDefaults
from tests.support import tiny


def greedy_chat(model, tokenizer, max_tokens=12, force_think=False, **options):
    defaults = RequestDefaults(model.generation_config, max_tokens=max_tokens, force_think=force_think, temperature=0)
    return Conversation(model, tokenizer, defaults, **options)


def start(saved, **options):
    return greedy_chat(*load(saved.folder), **{"chunk_size": 512} | options)


def ignore(text):
    pass


def cold_answer(saved, messages):
    tokenizer, messages = tiny.tokenizer(), [{"role": each.role, "content": each.content} for each in messages]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
    return tokenizer.decode(saved.stock.generate(ids, max_new_tokens=12)[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.full(
    but=["qwen3_moe-overrides0-1", "gpt_oss-overrides1-7", "qwen3_next-overrides2-7", "jamba-overrides3-512"]
)
@pytest.mark.parametrize("chunk_size", [1, 7, 512])
@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("qwen3_moe", {}), ("gpt_oss", {"sliding_window": 8}), ("qwen3_next", {}), ("jamba", {}), ("minimax", {})],
)
def test_each_turn_matches_a_cold_stock_run(model_type, overrides, chunk_size, tmp_path):
    saved = tiny.saved(model_type, tmp_path, with_tokenizer=True, **overrides)
    chat = start(saved, chunk_size=chunk_size)
    for turn, message in enumerate(["Hello", "Grüße 🌍", "More"]):
        deltas = []
        reply = chat.reply(message, deltas.append)
        assert "".join(deltas) == reply.text == cold_answer(saved, chat.messages[:-1])
        if model_type == "qwen3_moe":
            assert reply.result.cached_tokens >= (0, 0, 64)[turn]  # whole blocks
    assert len(chat.messages) == 6


def test_stopping_keeps_the_start_of_the_answer_and_the_cache(moe):
    chat = start(moe)
    assert not chat.stop()
    reply = chat.reply("Hello", lambda _: chat.stop())
    assert reply.result.finish_reason == "cancelled" and 1 < reply.result.output_tokens < 12
    reply = chat.reply("Again", ignore)
    assert reply.result.cached_tokens
    assert (reply.result.finish_reason, reply.text) == ("length", cold_answer(moe, chat.messages[:-1]))


def test_an_interrupt_between_two_layers_leaves_no_trace(moe):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, tokenizer = load(moe.folder, fuse=False)
    chat = greedy_chat(model, tokenizer)
    chat.reply("Hello", ignore)
    hook = model.model.layers[1].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        chat.reply("Lost", ignore)
    hook.remove()
    assert len(chat.messages) == 2
    assert chat.reply("Again", ignore).text == cold_answer(moe, chat.messages[:-1])


def test_the_context_is_a_limit(moe):
    chat = start(moe)
    with pytest.raises(KTransformersError, match="619 tokens, and the context holds 512"):
        chat.reply("x" * 600, ignore)
    assert chat.reply("x" * 490, ignore).result.output_tokens == 3


def test_force_think_opens_the_answer(moe):
    plain, thinking = (start(moe, force_think=flag).reply("Hello", ignore) for flag in (False, True))
    assert thinking.text.startswith("<think>\n")
    assert thinking.prompt_tokens == plain.prompt_tokens + len("<think>\n")


def test_stop_strings_and_a_temperature_of_zero_in_the_checkpoint(moe, tmp_path):
    expected = cold_answer(moe, [Message("user", "Hello")])
    stop = next(character for character in expected if character.isascii())
    folder = shutil.copytree(moe.folder, tmp_path / "model")
    defaults = {"do_sample": True, "temperature": 0.0, "stop_strings": [stop]}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    model, tokenizer = load(folder)
    reply = Conversation(model, tokenizer, RequestDefaults(model.generation_config, max_tokens=12)).reply(
        "Hello", ignore
    )
    assert (reply.result.finish_reason, reply.text) == ("stop", expected.partition(stop)[0])


def test_gpt_oss_reasoning_is_marked_and_kept_apart(tmp_path):
    tiny.saved("gpt_oss", tmp_path, vocab_size=320, eos_token_id=302)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<|channel|>", "<|message|>", "<|return|>"], special_tokens=True)
    tokenizer.chat_template += "{# <|channel|> #}"
    tokenizer.save_pretrained(tmp_path)
    model, tokenizer = load(tmp_path, speculation="off")  # the script says one token in each pass
    chat = greedy_chat(model, tokenizer, 100)
    said = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hi!<|return|>"
    script = iter(tokenizer.encode(said))
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(next(script)), 99))
    assert chat.reply("Hello", ignore).text == "<think>\nHm.\n</think>\n\nHi!"
    assert chat.messages[-1] == Message("assistant", "Hi!", reasoning="Hm.")
