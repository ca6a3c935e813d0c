"""The text of sampled tokens. The store holds only ids, so it comes from the model's tokenizer, if that is on disk."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from lightning_rl.store import Store


def tokenizer_of(store: Store) -> Any:
    """From the model's folder or the hub's local cache, never from the network. None if it is in neither."""
    from huggingface_hub import try_to_load_from_cache

    model = store.state.settings.get("model") or store.state.serving.base
    try:
        local = Path(model, "tokenizer.json")
        file = str(local) if model and local.is_file() else try_to_load_from_cache(model, "tokenizer.json")
        return _load(file) if isinstance(file, str) else None
    except Exception:  # a name that is no hub id, or a damaged file, for which the library raises a bare Exception
        return None


@lru_cache(maxsize=4)
def _load(file: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(file)


def pieces(tokenizer: Any, ids: list[int], logprobs: list[float]) -> list[tuple[str, float]]:
    """Each token's text and log-probability. Tokens that share a character are one piece. Without a tokenizer, ids."""
    if len(ids) != len(logprobs):
        return []
    if tokenizer is None or min(ids, default=0) < 0:
        return [(f"{id} ", logprob) for id, logprob in zip(ids, logprobs, strict=True)]
    found, context, start = [], 0, 0
    for end in range(1, len(ids) + 1):
        # Decoded after the piece before it, since a tokenizer may drop the space at the start of a text.
        known, text = (tokenizer.decode(ids[context:stop], skip_special_tokens=False) for stop in (start, end))
        if not text.endswith("\ufffd") or end == len(ids) or end - start == 4:
            found.append((text[len(known) :] or "\ufffd", sum(logprobs[start:end])))
            context, start = start, end
    return found
