"""Episode keys. Only their digests are ever stored."""

import hashlib
import ipaddress
import secrets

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
