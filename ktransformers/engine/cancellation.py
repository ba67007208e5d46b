"""Cancellation and concurrency limits for preprocessing (rendering, tokenizing, compiling grammars).

That work ends early once its client has left, and releases its permit while it waits for a sandbox process.
"""

import threading
from contextvars import ContextVar

from ktransformers.errors import KTransformersError


class Permit:
    """The right to preprocess. This default has no limit; the server's subclass admits a few requests at once."""

    def release(self) -> None:
        """Lets another request run. It does nothing if the permit is not held."""

    def reacquire(self) -> None:
        """Waits to get the permit back. It does nothing if the permit is held."""


# Whoever hands a request's work to a thread sets these in that thread's context.
cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)
permit: ContextVar[Permit] = ContextVar("permit", default=Permit())  # noqa: B039 (it has no state)


class Cancelled(KTransformersError):
    """The client has left."""


def check_cancelled() -> None:
    """Raises `Cancelled` if the current request was cancelled. Long work calls this between its steps."""
    if (event := cancelled.get()) and event.is_set():
        raise Cancelled("the request was cancelled.")
