"""A refusal, which each protocol writes in its own shape."""

import re
from collections.abc import Mapping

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
        self.headers = {"retry-after": "1"} if status == 503 else {}

    def keep_retry_after(self, headers: Mapping[str, str]) -> None:
        """Takes over the wait that a provider's refusal asks for, in seconds, as a date or in milliseconds."""
        for name, value in headers.items():
            if name.lower() in ("retry-after", "retry-after-ms") and re.fullmatch("[ -~]{1,64}", value):
                self.headers[name.lower()] = value


def outage(message: str) -> ApiError:
    """An error that is nobody's request's fault, and that clients try again."""
    return ApiError(503, message, "engine_unavailable", Skip.ENGINE_ERROR)


def rate_limited(message: str) -> ApiError:
    """To an episode it is an outage like any other, unless the agent's own retry gets past it."""
    return ApiError(429, message, "rate_limit_exceeded", Skip.ENGINE_ERROR)


def store_failure(error: StoreError) -> ApiError:
    return outage(f"The run's store cannot be used ({error}), so nothing was recorded. Perhaps its disk is full.")


def context_overflow(message: str) -> ApiError:
    return ApiError(400, message, "context_length_exceeded", Skip.CONTEXT_OVERFLOW)
