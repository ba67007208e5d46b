"""Characters, stop strings and reasoning."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import processors

from ktransformers import KTransformersError, load_tokenizer
from ktransformers.chat.messages import ContentDelta
from tests.chat.support import STYLES, TEMPLATES, FakeModel, ParsedOutput, fake_model, read, tokenizer_for
from tests.support import tiny, vocabularies


def test_text_streams_without_waiting_for_a_space_and_never_splits_a_character():
    model, text = FakeModel(tiny.tokenizer()), "สวัสดี🌍x"
    detokenizer = model.prompt(tools=()).new_detokenizer()
    deltas = [delta for token in model.encode(text + "é")[:-1] for delta in detokenizer.feed(token)]
    assert deltas == list(map(ContentDelta, text))
    assert detokenizer.finish() == [ContentDelta("\ufffd")]


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece", "gemma4"])
def test_a_gguf_tokenizer_is_read_as_it_decodes(kind, tmp_path):
    values = getattr(vocabularies, kind)() | {"tokenizer.chat_template": tiny.CHAT_TEMPLATE}
    model = FakeModel(load_tokenizer(vocabularies.write(tmp_path / "model.gguf", values)))
    for text in vocabularies.shuffled_texts(50):
        ids = model.encode(text)
        expected = model.tokenizer.decode(ids)
        assert read(model.prompt(tools=()), ids).content == model.processor.decode(ids) == expected


def test_a_raw_completion_keeps_its_first_space_and_all_tags(tmp_path):
    model = FakeModel(load_tokenizer(vocabularies.write(tmp_path / "model.gguf", vocabularies.sentencepiece())))
    assert read(model.processor.text_prompt("abc"), model.encode("ab<think>c</think>")) == ParsedOutput(
        " ab<think>c</think>"
    )


def test_ids_without_a_token_and_special_tokens_are_not_text():
    model = FakeModel(tiny.tokenizer(), vocab_size=400)
    ids = [*model.encode("a<|pad|>"), 399, *model.encode("b")]
    assert read(model.processor.text_prompt([5]), ids).content == model.processor.decode(ids) == "ab"
    assert [model.processor.token_bytes(token) for token in ids] == [b"a", b"<|pad|>", b"", b"b"]


def test_a_prompt_has_one_bos():
    tokenizer = tokenizer_for(TEMPLATES["hermes"])
    bos = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
    model = FakeModel(tokenizer)
    for prompt in (model.prompt(), model.processor.text_prompt("Hi"), model.processor.text_prompt("<s>Hi")):
        assert (prompt.ids[0], prompt.ids.count(bos)) == (bos, 1)


@settings(deadline=None, max_examples=300)
@given(st.text("the é", max_size=30), st.lists(st.text("the é", min_size=1, max_size=4), max_size=3))
def test_the_text_ends_before_the_first_stop_string_to_be_complete(text, stop):
    model, expected = fake_model("hermes"), text
    for end in range(len(text) + 1):
        if lengths := [len(one) for one in stop if text[:end].endswith(one)]:
            expected = text[: end - max(lengths)]
            break
    assert model.parse(text, tools=(), stop=stop).content == expected
    assert read(model.processor.text_prompt("a", stop), model.encode(text)).content == expected


def test_only_what_may_become_a_stop_string_is_held_back():
    model = FakeModel(tiny.tokenizer())
    detokenizer = model.processor.text_prompt("a", ["END"]).new_detokenizer()
    fed = [
        (ParsedOutput.of(detokenizer.feed(token)).content, detokenizer.is_stopped) for token in model.encode("aENEND")
    ]
    assert fed == [("a", False), ("", False), ("", False), ("EN", False), ("", False), ("", True)]
    assert detokenizer.feed(model.encode("x")[0]) == detokenizer.finish() == []


def test_a_special_token_can_be_a_stop_string():
    assert fake_model("hermes").parse("a<s>b<pad>c", stop=["<pad>"]).content == "ab"


def test_stop_strings_spare_reasoning_and_arguments():
    model = fake_model("hermes")
    said = model.output_for("One S", [("weather", {"city": "STOP"})], "STOP?") + " two STOP three"
    assert model.parse(said, stop=["STOP"]) == ParsedOutput("One S\n two ", "STOP?", [("weather", '{"city": "STOP"}')])


def test_an_empty_stop_string_is_refused():
    with pytest.raises(KTransformersError, match="cannot be empty"):
        fake_model("hermes").processor.text_prompt("a", [""])


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("opening", "said", "expected"),
    [
        ("", "\n<think>\nHm.\n\nSo.\n</think>\n\nHi!\n", ParsedOutput("Hi!\n", "Hm.\n\nSo.")),
        ("", "<think>\n\n</think>\n\nHi!", ParsedOutput("Hi!")),
        ("", "<think>\nHm </thi", ParsedOutput("", "Hm </thi")),
        ("", " \nHi! ", ParsedOutput(" \nHi! ")),
        ("", "<thinker>", ParsedOutput("<thinker>")),
        ("", "Write <think> and </think>.", ParsedOutput("Write <think> and </think>.")),
        ("<think>\n", "Hm.\n</think>\n\nHi!", ParsedOutput("Hi!", "Hm.")),
        ("<think>\n", "<think>Hm.</think>Hi!", ParsedOutput("Hi!", "Hm.")),
        ("<think>", "</think>Hi!", ParsedOutput("Hi!")),
        ("<think></think>", "\nHi!", ParsedOutput("Hi!")),
    ],
)
def test_reasoning(opening, said, expected, style):
    model = fake_model("hermes", style)
    assert model.parse(said, template_kwargs={"opening": opening}) == expected
    assert model.parse(said, template_kwargs={"opening": opening}, tools=()) == expected


def test_force_think_opens_the_reasoning_once_and_its_tokens_are_counted():
    model = fake_model("hermes")
    assert model.rendered(force_think=True).endswith("[assistant]<think>\n")
    assert model.rendered(force_think=True, template_kwargs={"opening": "<think>"}).endswith("[assistant]<think>")
    detokenizer = model.prompt(force_think=True).new_detokenizer()
    deltas = [delta for token in model.encode("Let me see.</think>Hi!") for delta in detokenizer.feed(token)]
    assert ParsedOutput.of(deltas) == ParsedOutput("Hi!", "Let me see.")
    assert detokenizer.reasoning_tokens == len(model.encode("Let me see.</think>"))


def test_granite_wraps_the_content_after_reasoning():
    assert fake_model("granite").parse("<think>Hm.</think><response>Hi!</response>", tools=()) == ParsedOutput(
        "Hi!", "Hm."
    )
