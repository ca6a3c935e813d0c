"""The part of a prompt that a provider read from its cache or wrote to it, which has prices of its own."""

from typing import Any

from lightning_rl.records import Json

_LIFETIMES = "cache_creation_token_details"


def cached_input(details: Any, prompt_tokens: int) -> Json:
    """What to add to a chat reply's `usage`, from a provider's `prompt_tokens_details`. The names are litellm's.

    Counts that cannot be right are left out, so those tokens get the ordinary price.
    """

    def count(source: Any, name: str) -> int:
        value = source.get(name) if isinstance(source, dict) else None
        return value if type(value) is int and value > 0 else 0

    read, written = count(details, "cached_tokens"), count(details, "cache_write_tokens")
    if not 0 < read + written <= prompt_tokens:
        return {}
    kept: Json = {"cached_tokens": read, "cache_write_tokens": written}
    if 0 < (for_an_hour := count(details.get(_LIFETIMES), "ephemeral_1h_input_tokens")) <= written:
        kept[_LIFETIMES] = {
            "ephemeral_1h_input_tokens": for_an_hour,
            "ephemeral_5m_input_tokens": written - for_an_hour,
        }
    return {"prompt_tokens_details": kept}
