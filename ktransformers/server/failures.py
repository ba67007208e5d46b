"""Why a request is not answered, whichever protocol words it."""

from starlette.requests import ClientDisconnect

from ktransformers.engine.batching.requests import ContextExceeded, EngineClosed, QueueFull
from ktransformers.errors import KTransformersError, first_line


class Failure(KTransformersError):
    """The message may quote the request, so it is for the client alone. The log gets the code."""

    def __init__(
        self, status: int, code: str, message: str, field: str | None = None, fault: Exception | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.field = status, code, field
        self.fault = fault  # what went wrong, if it was not the request


class PromptTooLong(Failure):
    """Agents shorten their history when they meet this, but each knows it only in its own protocol's words."""

    def __init__(self, error: ContextExceeded) -> None:
        super().__init__(400, "context_length_exceeded", str(error))
        self.tokens, self.most = error.tokens, error.context - 1


def invalid(field: str, complaint: str) -> Failure:
    return Failure(400, "invalid_value", f"{field}: {complaint}", field)


def unsupported(field: str, reason: str) -> Failure:
    return Failure(400, "unsupported_parameter", f"{field} is not supported: {reason}", field)


def client_left() -> Failure:
    """For the log and the metrics, with the status that nginx made up for it."""
    return Failure(499, "disconnected", "the client has gone.")


def shutting_down() -> Failure:
    return Failure(503, "shutting_down", "the server is shutting down.")


def generation_failed(error: Exception) -> Failure:
    """502 tells a fault of the model or an operator from 500, a bug in the server."""
    cause = str(error) if isinstance(error, KTransformersError) else f"{type(error).__name__}: {first_line(error)}"
    return Failure(502, "generation_failed", f"generation failed: {cause}", fault=error)


def as_failure(error: Exception) -> Failure:
    match error:
        case Failure():
            return error
        case ContextExceeded():
            return PromptTooLong(error)
        case QueueFull():
            return Failure(429, "queue_full", str(error))
        case EngineClosed():
            return shutting_down()
        case ClientDisconnect():
            return client_left()
        case KTransformersError():
            return Failure(400, "invalid_request", str(error))
    return Failure(500, "internal_error", f"a bug raised {type(error).__name__}. See the server's log.", fault=error)
