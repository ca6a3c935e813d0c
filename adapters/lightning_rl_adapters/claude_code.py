"""Claude Code."""

from lightning_rl.episodes.programs import DONE, Configuration, Connection, tool_use
from lightning_rl.records import Json


def configure(connection: Connection) -> Configuration:
    variables = {
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
        "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",  # without them a summary looks like any other call
        "ANTHROPIC_MODEL": "policy",
    }
    window = {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(connection.context_tokens)} if connection.context_tokens else {}
    reply = {"CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(connection.reply_tokens)} if connection.reply_tokens else {}
    others = [f"CLAUDE_CODE_USE_{provider}" for provider in ("BEDROCK", "VERTEX", "FOUNDRY")]
    return Configuration(variables | window | reply, dropped=("CLAUDE_CONFIG_DIR", "ANTHROPIC_AUTH_TOKEN", *others))


def replies_that_run(script: str) -> list[Json]:
    return [tool_use("Bash", command=script), DONE]
