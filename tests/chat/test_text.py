"""Characters, stop strings and reasoning."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import processors

from ktransformers import KTransformersError, load_tokenizer
from ktransformers.chat.messages import Content
from tests.chat.speakers import STYLES, TEMPLATES, Answer, Speaker, read, speaker, tokenizer_for
from tests.support import tiny, vocabularies


def test_text_streams_without_waiting_for_a_space_and_never_splits_a_character():
    model, text = Speaker(tiny.tokenizer()), "สวัสดี🌍x"
    reader = model.prompt(tools=()).reader()
    pieces = [piece for token in model.encode(text + "é")[:-1] for piece in reader.feed(token)]
    assert pieces == list(map(Content, text))
    assert reader.finish() == [Content("\ufffd")]


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_a_gguf_tokenizer_is_read_as_it_decodes(kind, tmp_path):
    values = getattr(vocabularies, kind)() | {"tokenizer.chat_template": tiny.CHAT_TEMPLATE}
    model = Speaker(load_tokenizer(vocabularies.write(tmp_path / "model.gguf", values)))
    for text in vocabularies.shuffled_texts(50):
        ids = model.encode(text)
        expected = model.tokenizer.decode(ids)
        assert read(model.prompt(tools=()), ids).content == model.language.decode(ids) == expected


def test_a_raw_completion_keeps_its_first_space_and_all_tags(tmp_path):
    model = Speaker(load_tokenizer(vocabularies.write(tmp_path / "model.gguf", vocabularies.sentencepiece())))
    assert read(model.language.text("abc"), model.encode("ab<think>c</think>")) == Answer(" ab<think>c</think>")


def test_ids_without_a_token_and_special_tokens_are_not_text():
    model = Speaker(tiny.tokenizer(), vocabulary=400)
    ids = [*model.encode("a<|pad|>"), 399, *model.encode("b")]
    assert read(model.language.text([5]), ids).content == model.language.decode(ids) == "ab"
    assert [model.language.token_bytes(token) for token in ids] == [b"a", b"<|pad|>", b"", b"b"]


def test_a_prompt_has_one_bos():
    tokenizer = tokenizer_for(TEMPLATES["hermes"])
    bos = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
    model = Speaker(tokenizer)
    for prompt in (model.prompt(), model.language.text("Hi"), model.language.text("<s>Hi")):
        assert (prompt.ids[0], prompt.ids.count(bos)) == (bos, 1)


@settings(deadline=None, max_examples=300)
@given(st.text("the é", max_size=30), st.lists(st.text("the é", min_size=1, max_size=4), max_size=3))
def test_the_text_ends_before_the_first_stop_string_to_be_complete(text, stop):
    model, expected = speaker("hermes"), text
    for end in range(len(text) + 1):
        if lengths := [len(one) for one in stop if text[:end].endswith(one)]:
            expected = text[: end - max(lengths)]
            break
    assert model.hear(text, tools=(), stop=stop).content == expected
    assert read(model.language.text("a", stop), model.encode(text)).content == expected


def test_only_what_may_become_a_stop_string_is_held_back():
    model = Speaker(tiny.tokenizer())
    reader = model.language.text("a", ["END"]).reader()
    fed = [(Answer.of(reader.feed(token)).content, reader.is_stopped) for token in model.encode("aENEND")]
    assert fed == [("a", False), ("", False), ("", False), ("EN", False), ("", False), ("", True)]
    assert reader.feed(model.encode("x")[0]) == reader.finish() == []


def test_a_special_token_can_be_a_stop_string():
    assert speaker("hermes").hear("a<s>b<pad>c", stop=["<pad>"]).content == "ab"


def test_stop_strings_spare_reasoning_and_arguments():
    model = speaker("hermes")
    said = model.says("One S", [("weather", {"city": "STOP"})], "STOP?") + " two STOP three"
    assert model.hear(said, stop=["STOP"]) == Answer("One S\n two ", "STOP?", [("weather", '{"city": "STOP"}')])


def test_an_empty_stop_string_is_refused():
    with pytest.raises(KTransformersError, match="cannot be empty"):
        speaker("hermes").language.text("a", [""])


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("opening", "said", "expected"),
    [
        ("", "\n<think>\nHm.\n\nSo.\n</think>\n\nHi!\n", Answer("Hi!\n", "Hm.\n\nSo.")),
        ("", "<think>\n\n</think>\n\nHi!", Answer("Hi!")),
        ("", "<think>\nHm </thi", Answer("", "Hm </thi")),
        ("", " \nHi! ", Answer(" \nHi! ")),
        ("", "<thinker>", Answer("<thinker>")),
        ("", "Write <think> and </think>.", Answer("Write <think> and </think>.")),
        ("<think>\n", "Hm.\n</think>\n\nHi!", Answer("Hi!", "Hm.")),
        ("<think>\n", "<think>Hm.</think>Hi!", Answer("Hi!", "Hm.")),
        ("<think>", "</think>Hi!", Answer("Hi!")),
        ("<think></think>", "\nHi!", Answer("Hi!")),
    ],
)
def test_reasoning(opening, said, expected, style):
    model = speaker("hermes", style)
    assert model.hear(said, template_options={"opening": opening}) == expected
    assert model.hear(said, template_options={"opening": opening}, tools=()) == expected


def test_force_think_opens_the_reasoning_once_and_its_tokens_are_counted():
    model = speaker("hermes")
    assert model.rendered(force_think=True).endswith("[assistant]<think>\n")
    assert model.rendered(force_think=True, template_options={"opening": "<think>"}).endswith("[assistant]<think>")
    reader = model.prompt(force_think=True).reader()
    pieces = [piece for token in model.encode("Let me see.</think>Hi!") for piece in reader.feed(token)]
    assert Answer.of(pieces) == Answer("Hi!", "Let me see.")
    assert reader.reasoning_tokens == len(model.encode("Let me see.</think>"))


def test_granite_wraps_the_content_after_reasoning():
    assert speaker("granite").hear("<think>Hm.</think><response>Hi!</response>", tools=()) == Answer("Hi!", "Hm.")
