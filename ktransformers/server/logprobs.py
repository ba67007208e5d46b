"""Log-probabilities as OpenAI writes them, and Ollama after it."""

from collections.abc import Callable, Sequence

from ktransformers.engine.batching.requests import Token
from ktransformers.server.replies import Json


def entries(tokens: Sequence[Token], token_bytes: Callable[[int], bytes]) -> list[Json]:
    def entry(token: int, logprob: float | None) -> Json:
        content = token_bytes(token)
        return {"token": spelled(content), "logprob": finite(logprob), "bytes": list(content)}

    return [
        {**entry(token.id, token.logprob), "top_logprobs": [entry(*each) for each in token.likeliest]}
        for token in tokens
    ]


def finite(logprob: float | None) -> float:
    """JSON has no infinity, so OpenAI writes -9999 for a token that cannot come."""
    return logprob if logprob is not None and logprob > -9999 else -9999.0


def spelled(token: bytes) -> str:
    """Parts of a character are written as escapes, which keeps such tokens apart."""
    return token.decode(errors="backslashreplace")
