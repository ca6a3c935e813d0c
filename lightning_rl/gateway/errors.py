"""A refusal, which each protocol writes in its own shape."""

from lightning_rl.records import Skip


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, skip: Skip = Skip.REFUSED) -> None:
        """`skip` is the reason under which a call that met this error is recorded."""
        super().__init__(message)
        self.status, self.message, self.code, self.skip = status, message, code, skip


def outage(message: str) -> ApiError:
    """An error that is nobody's request's fault, and that clients try again."""
    return ApiError(503, message, "engine_unavailable", Skip.ENGINE_ERROR)
