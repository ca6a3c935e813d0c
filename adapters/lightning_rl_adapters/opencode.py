"""opencode."""

import json

from lightning_rl.episodes.programs import DONE, Configuration, Connection, tool_use
from lightning_rl.records import Json

_DOWNLOADS = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")


def configure(connection: Connection) -> Configuration:
    limit = {"context": connection.context_tokens, "output": connection.reply_tokens or 4096}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": "{env:OPENAI_BASE_URL}", "apiKey": "{env:OPENAI_API_KEY}"},
        "models": {"policy": {"limit": limit} if connection.context_tokens else {}},
    }
    settings = {"model": "gateway/policy", "share": "disabled", "provider": {"gateway": provider}}
    offline = {f"OPENCODE_DISABLE_{name}": "true" for name in _DOWNLOADS} | {"npm_config_offline": "true"}
    return Configuration(offline | {"OPENCODE_CONFIG_CONTENT": json.dumps(settings)})


def replies_that_run(script: str) -> list[Json]:
    return [tool_use("bash", command=script, description="Solve the task"), DONE]
