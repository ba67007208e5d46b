"""Ollama's protocol: chat, generate, and what its clients ask about the model."""

from ktransformers.server.ollama.routing import routes
from ktransformers.server.ollama.wording import error_body

__all__ = ["error_body", "routes"]
