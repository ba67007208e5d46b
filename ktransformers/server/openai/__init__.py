"""OpenAI's protocol: chat completions, responses, legacy completions and the list of models."""

from ktransformers.server.openai.routing import routes
from ktransformers.server.openai.wording import error_body

__all__ = ["error_body", "routes"]
