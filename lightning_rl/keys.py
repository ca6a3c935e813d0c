"""Keys and passwords. Only the digests of keys are ever stored, and nothing of a password."""

import hashlib
import ipaddress
import re
import secrets
from urllib.parse import unquote

PASSWORD_VARIABLE = "LIGHTNING_RL_STORE_PASSWORD"
_PREFIX = "lrl-episode-"


def episode_key(episode_id: str) -> str:
    return f"{_PREFIX}{episode_id}-{secrets.token_hex(16)}"


def episode_of(key: str) -> str | None:
    """The episode that a key claims to belong to."""
    return key.removeprefix(_PREFIX).rpartition("-")[0] if key.startswith(_PREFIX) and key.isascii() else None


def digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def is_loopback(host: str) -> bool:
    if host in ("127.0.0.1", "localhost"):
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def without_parameter(url: str, name: str) -> tuple[str, str]:
    """The URL without this parameter of its query, and the parameter's value."""
    start, _, query = url.partition("?")
    pairs = [pair for pair in query.split("&") if pair]
    values = [unquote(pair.partition("=")[2]) for pair in pairs if pair.startswith(f"{name}=")]
    rest = "&".join(pair for pair in pairs if not pair.startswith(f"{name}="))
    return start + f"?{rest}" * bool(rest), "".join(values[-1:])


def without_password(url: str) -> tuple[str, str]:
    """The URL without its password, and that. Up to the host's `@`, it may hold any character unescaped."""
    if found := re.match(r"([\w+]+://[^:@/?]*):(?!\d+(?:/\w*)?\?\w+=)(.*?)(@[^@?=]*(?:\?\w+=.*)?)$", url, re.S):
        return without_parameter(found[1] + found[3], "password")[0], unquote(found[2])
    return without_parameter(url, "password")
