"""Keeps the work before the engine, such as rendering and tokenizing, out of the way of other requests.

It ends early once nobody waits for it, and it gives up its turn while it waits for another process.
"""

import threading
from contextvars import ContextVar

from ktransformers.errors import KTransformersError


class Permit:
    """The right to work in this process. The server gives it to only a few requests at once, with a subclass."""

    def release(self) -> None:
        """Lets another request have it, unless it is paused already."""

    def reacquire(self) -> None:
        """Waits to have it again, if it is paused."""


# Whoever hands a request's work to a thread sets these in that thread's context.
cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)
permit: ContextVar[Permit] = ContextVar("turn", default=Permit())  # noqa: B039 (it has no state)


class Cancelled(KTransformersError):
    """The client has left."""


def check_cancelled() -> None:
    """Long work calls this between its steps."""
    if (event := cancelled.get()) and event.is_set():
        raise Cancelled("the request was cancelled.")
