"""mini-swe-agent."""

from lightning_rl.episodes.programs import Configuration, Connection, tool_use
from lightning_rl.records import Json


def configure(connection: Connection) -> Configuration:
    variables = {
        "MSWEA_CONFIGURED": "true",
        "MSWEA_COST_TRACKING": "ignore_errors",
        "MSWEA_MODEL_NAME": "openai/policy",
        # It would otherwise retry a refusal, such as that of --max-calls, for four minutes. Its client retries outages.
        "MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT": "1",
    }
    return Configuration(variables, imports=["litellm", "openai.resources.chat", "typer", "prompt_toolkit"])


def replies_that_run(script: str) -> list[Json]:
    return [tool_use("bash", command=script), tool_use("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")]
