"""Anthropic's protocol: messages, and the count of their tokens."""

from ktransformers.server.anthropic.routing import routes
from ktransformers.server.anthropic.wording import error_body

__all__ = ["error_body", "routes"]
