"""Anthropic's and Ollama's own clients, and one way to put a question in every protocol."""

from functools import cache

import anthropic
import httpx2
import ollama

from tests.server.support import PATIENCE


@cache
def anthropic_client(server):
    return anthropic.Anthropic(
        base_url=server.url,
        api_key=server.key or "none",
        max_retries=0,
        timeout=PATIENCE,
        http_client=httpx2.Client(trust_env=False),
        _strict_response_validation=True,
    )


@cache
def ollama_client(server):
    headers = {"authorization": f"Bearer {server.key or 'none'}"}
    return ollama.Client(server.url, headers=headers, timeout=PATIENCE, trust_env=False)


# Each gives the text of a greedy answer.


def messages(server, system, question, limit, stream):
    client = anthropic_client(server).messages
    fields = {
        "model": "any",
        "system": system,
        "messages": [{"role": "user", "content": question}],
        "max_tokens": limit,
    }
    fields["extra_body"] = {"temperature": 0}
    if not stream:
        return "".join(block.text for block in client.create(**fields).content)
    with client.stream(**fields) as events:
        return "".join(events.text_stream)


def responses(server, system, question, limit, stream):
    answer = server.client.responses.create(
        model="any", instructions=system, input=question, max_output_tokens=limit, temperature=0, stream=stream
    )
    if not stream:
        return answer.output_text
    return "".join(event.delta for event in answer if event.type == "response.output_text.delta")


def ollama_chat(server, system, question, limit, stream):
    history = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    answer = ollama_client(server).chat("any", history, stream=stream, options={"num_predict": limit, "temperature": 0})
    return "".join(chunk.message.content for chunk in (answer if stream else [answer]))


def ollama_generate(server, system, question, limit, stream):
    options = {"num_predict": limit, "temperature": 0}
    answer = ollama_client(server).generate("any", question, system=system, stream=stream, options=options)
    return "".join(chunk.response for chunk in (answer if stream else [answer]))


PROTOCOLS = [messages, responses, ollama_chat, ollama_generate]


def chat_completions(server, system, question, limit):
    history = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return server.chat(history, max_tokens=limit, temperature=0).choices[0].message.content
