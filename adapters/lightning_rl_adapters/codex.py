"""Codex CLI. It reads no base URL from the environment, so it gets a settings file."""

import json

from lightning_rl.episodes.programs import DONE, Configuration, Connection, tool_use
from lightning_rl.records import Json

_SETTINGS = """\
# A name that Codex does not know gets plain function tools, and the shortest prompt.
model = "policy"
model_provider = "gateway"
model_providers.gateway = {{ name = "gateway", base_url = {url}, env_key = "OPENAI_API_KEY" }}
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features = {{ plugins = false, apps = false }}
"""


def configure(connection: Connection) -> Configuration:
    window = f"model_context_window = {connection.context_tokens}\n" if connection.context_tokens else ""
    settings = _SETTINGS.format(url=json.dumps(connection.base_url)) + window
    return Configuration(files={".codex/config.toml": settings}, dropped=("CODEX_HOME",))


def replies_that_run(script: str) -> list[Json]:
    return [tool_use("exec_command", cmd=script), DONE]
