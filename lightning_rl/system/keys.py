"""Keys and passwords. Only the digests of keys are ever stored, and nothing of a password."""

import hashlib
import ipaddress
import os
import re
import secrets
from collections.abc import Mapping
from urllib.parse import unquote

from lightning_rl.errors import InputError

KEY_VARIABLE, PASSWORD_VARIABLE = "LIGHTNING_RL_API_KEY", "LIGHTNING_RL_STORE_PASSWORD"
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


def key_in_environment() -> str:
    """Empty if none is set."""
    return os.environ.get(KEY_VARIABLE, "").strip()


def users_key(host: str) -> str:
    """Empty if none is set, which will do only on loopback."""
    if not (key := key_in_environment()) and not is_loopback(host):
        raise InputError(f"Listening on {host} lets others in. Set {KEY_VARIABLE} to a secret first.")
    return key


def without_secrets(env: Mapping[str, str]) -> dict[str, str]:
    """For the processes that we start, which may run what the model wrote."""
    return {name: env[name] for name in env if name not in (KEY_VARIABLE, PASSWORD_VARIABLE, "RAY_AUTH_TOKEN")}


def without_parameter(url: str, name: str) -> tuple[str, str]:
    """The URL without this parameter of its query, and the parameter's value."""
    start, _, query = url.partition("?")
    pairs = [pair for pair in query.split("&") if pair]
    values = [unquote(pair.partition("=")[2]) for pair in pairs if pair.startswith(f"{name}=")]
    rest = "&".join(pair for pair in pairs if not pair.startswith(f"{name}="))
    return f"{start}?{rest}" if rest else start, "".join(values[-1:])


def without_password(url: str) -> tuple[str, str]:
    """The URL without its password, and that. One that may hide a password elsewhere is refused, and never shown."""
    parts = re.fullmatch(r"([\w+]+://)(?:([^/?]*)@)?([^/?@]*)((?:/[^?@]*)?(?:\?.*)?)", url)
    hosts = parts and all(re.fullmatch(r"(\[.*]|[^:]*)(:\d+)?", host) for host in parts[3].split(","))
    if not (parts and hosts) or "sslpassword=" in url or re.search(r"\?[^=]*@", parts[4]):
        raise InputError(
            "--store must be like postgresql://user@host:5432/database. "
            f"Put the password into {PASSWORD_VARIABLE}, or percent-encode it."
        )
    user, _, password = (parts[2] or "").partition(":")
    rest, in_query = without_parameter(parts[1] + (f"{user}@" if user else "") + parts[3] + parts[4], "password")
    return rest, unquote(password) or in_query
