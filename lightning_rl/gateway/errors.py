"""A refusal, which each protocol writes in its own shape."""

import re

from lightning_rl.errors import StoreError
from lightning_rl.records import Skip

BAD_REQUEST_STATUSES = (400, 413, 422)
"""With these an engine or a provider blames the request, so another try would not help."""
TOO_LONG = re.compile(
    r"maximum (context|model) length|context.length.exceeded|max_model_len|prompt is too long|context window", re.I
)


class HungUp(ConnectionError):
    """The agent has gone, as against a provider."""


class ApiError(Exception):
    """Why a request gets no reply: the HTTP status, the words and the code that its client is sent."""

    def __init__(self, status: int, message: str, code: str | None = None, skip: Skip = Skip.REFUSED) -> None:
        """`skip` is the reason under which a call that met this error is recorded."""
        super().__init__(message)
        self.status, self.message, self.code, self.skip = status, message, code, skip


def outage(message: str) -> ApiError:
    """An error that is nobody's request's fault, and that clients try again."""
    return ApiError(503, message, "engine_unavailable", Skip.ENGINE_ERROR)


def store_failure(error: StoreError) -> ApiError:
    return outage(f"The run's store cannot be used ({error}), so nothing was recorded. Perhaps its disk is full.")


def context_overflow(message: str) -> ApiError:
    return ApiError(400, message, "context_length_exceeded", Skip.CONTEXT_OVERFLOW)
