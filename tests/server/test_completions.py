"""/v1/completions, and text that is hard to stream."""

import pytest

from tests.server.support import assert_as_stock, greedy, text_of
from tests.support import tiny

encode = tiny.tokenizer().encode
FIRST, SECOND = "Once upon", "a time"


def streamed_texts(chunks):
    texts = {}
    for chunk in chunks:
        for choice in chunk.choices:
            texts[choice.index] = texts.get(choice.index, "") + choice.text
    return [texts[index] for index in sorted(texts)]


@pytest.mark.parametrize("prompt", [FIRST, [FIRST], encode(FIRST), [encode(FIRST)]])
def test_every_form_of_a_prompt_is_continued_as_by_the_stock_model(plain, moe, prompt):
    assert_as_stock(plain.complete(prompt, max_tokens=12, logprobs=0), moe.stock, encode(FIRST), 12)


@pytest.mark.parametrize("prompts", [[FIRST, SECOND], [encode(FIRST), encode(SECOND)]])
@pytest.mark.parametrize("echo", [False, True])
def test_the_choices_of_several_prompts_come_in_order(plain, moe, prompts, echo):
    expected = [text * echo + text_of(greedy(moe.stock, encode(text), 6)[0]) for text in (FIRST, FIRST, SECOND, SECOND)]
    answer = plain.complete(prompts, n=2, best_of=2, max_tokens=6, echo=echo)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
    assert answer.usage.prompt_tokens == len(FIRST + SECOND)
    assert streamed_texts(plain.complete(prompts, n=2, max_tokens=6, echo=echo, stream=True)) == expected


def test_logprobs_hold_the_likeliest_tokens_and_the_chosen_one(plain, moe):
    [a] = encode("a")
    expected = greedy(moe.stock, encode(FIRST), 1)[1][0]
    logprobs = plain.complete(FIRST, max_tokens=1, logprobs=2, logit_bias={a: 100}).choices[0].logprobs
    assert (logprobs.tokens, logprobs.token_logprobs) == (["a"], [logprobs.top_logprobs[0]["a"]])
    values = [*expected.topk(2).values.tolist(), expected[a].item()]
    assert list(logprobs.top_logprobs[0].values()) == pytest.approx(values, abs=2e-4)


def test_offsets_count_characters_and_impossible_tokens_have_a_finite_logprob(steered):
    steered.will_say("é", 270, "!")
    [choice] = steered.complete(logprobs=2).choices
    assert (choice.text, choice.logprobs.tokens) == ("é<270>!", ["\\xc3", "\\xa9", "<270>", "!"])
    assert choice.logprobs.text_offset == [0, 0, 1, 6]
    assert [list(top.values()) for top in choice.logprobs.top_logprobs] == [[0, -9999]] * 4


@pytest.mark.parametrize(
    ("said", "stop", "expected"),
    [
        (["one END two"], "END", "one "),  # across tokens
        (["a", 270, "b"], "70>b", "a<2"),  # from the middle of a token
        (["a", 270, "b"], ["x", "27"], "a<"),  # inside one
        (["EN ENEND"], "END", "EN EN"),
        (["nearly EN"], "END", "nearly EN"),
        (["日本語 🙂\u2028!"], None, "日本語 🙂\u2028!"),  # a byte a token
        (["a🙂🙃"], "🙃", "a🙂"),
    ],
)
def test_text_is_the_same_streamed_or_not_with_nothing_leaked_or_lost(steered, said, stop, expected):
    for read in (
        lambda: steered.complete(stop=stop).choices[0].text,
        lambda: streamed_texts(steered.complete(stop=stop, stream=True))[0],
        lambda: steered.chat(stop=stop).choices[0].message.content,
        lambda: steered.streamed_chat(stop=stop).choices[0].message.content,
    ):
        steered.will_say(*said)
        assert read() == expected
    assert " 200 stop: " in steered.log.splitlines()[-1]
