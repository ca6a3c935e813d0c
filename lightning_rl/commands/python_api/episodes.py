"""Episodes inside the user's own service, whose model calls go to `lightning-rl serve`."""

import contextlib
import hashlib
import os
import re
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from lightning_rl.errors import InputError, RunError

_DEFAULT_URL = "http://127.0.0.1:8765"
_installing = threading.Lock()


class LiveEpisode:
    """What `with episode()` gives: the episode's id, and a way to reward it."""

    def __init__(self, id: str, url: str, key: str) -> None:
        self.id, self._url, self._key = id, url, key

    def reward(
        self,
        value: float,
        name: str = "reward",
        *,
        agent: str | None = None,
        response_id: str | None = None,
        comment: str | None = None,
        correction: str | dict[str, Any] | None = None,
    ) -> None:
        """Scores the episode, one agent's part in it, or one reply. It works after the block has ended, too."""
        from lightning_rl.episodes.inside import context

        if context.runners_episode():
            return context.notice("Under train and eval an agent cannot reward itself: episode.reward() does nothing.")
        body = {"episode_id": self.id, "value": float(value), "name": name, "agent": agent, "response_id": response_id}
        body |= {"comment": comment, "correction": correction}
        try:
            context.post(f"{self._url}/v1/rewards", self._key, body)
        except OSError as error:
            cause = error.read().decode(errors="replace")[:500] if hasattr(error, "read") else error
            raise RunError(f"{self._url} did not take the reward: {cause}") from None


@contextlib.contextmanager
def episode(id: str | None = None, *, task: str | None = None, url: str | None = None) -> Iterator[LiveEpisode]:
    """Model calls made inside the block, and in the threads and asyncio tasks that it starts, form one episode.

    Without an `id` the episode is new, and ends with the block. With one, several blocks can add to it.
    Episodes with the same `task` are compared with each other. `url` is the gateway's, by default OPENAI_BASE_URL.
    """
    from lightning_rl.episodes.inside import context

    if id is not None and not re.fullmatch(r"[!-~]{1,256}", id := str(id)):
        raise InputError(f"An episode's id has 1 to 256 ASCII characters and no spaces, which {id!r} does not.")
    _install_adapters()
    key = os.environ.get("LIGHTNING_RL_API_KEY", "").strip()
    if url is None and (url := os.environ.get("OPENAI_BASE_URL")):
        key = key or os.environ.get("OPENAI_API_KEY", "")
    url = (url or _DEFAULT_URL).rstrip("/").removesuffix("/v1")
    live = LiveEpisode(id or os.urandom(8).hex(), url, key)
    task = "" if task is None else quote(str(task))
    task = task if len(task) <= 256 else hashlib.sha256(task.encode()).hexdigest()
    block = context.Block({"x-lightning-episode": live.id, "x-lightning-task": task})
    token = context.BLOCK.set(block)
    try:
        yield live
    finally:
        block.open = False
        with contextlib.suppress(ValueError):  # an abandoned generator is closed in another context
            context.BLOCK.reset(token)
        if block.spans:
            context.send_spans(f"{url}/e/{quote(live.id, safe='')}", key, block.spans)
        if id is None and not context.runners_episode():
            with contextlib.suppress(OSError):  # it made no call, or it will end when it has been idle
                context.post(f"{url}/v1/episodes/{live.id}/end", key, {})


def _install_adapters() -> None:
    from lightning_rl.episodes.inside import context, imports
    from lightning_rl.episodes.variables import adapters

    with _installing:
        if not imports.installed():
            context.follow_threads()
            imports.install(adapters())
