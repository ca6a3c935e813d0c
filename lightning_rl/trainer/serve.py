"""The gateway alone, for agents that run elsewhere."""

import asyncio
from collections.abc import Callable

from lightning_rl.config import Settings
from lightning_rl.records import Json
from lightning_rl.trainer import directory, run
from lightning_rl.trainer.report import Report


async def serve(settings: Settings, report: Report, on_ready: Callable[[Json], None]) -> None:
    """Runs until it is cancelled, or until hosted calls reach --max-cost."""
    async with run.opened(settings, report, runs_agents=False) as current:
        version = directory.chosen_version(current.store, current.dir, settings.version)
        await current.fleet.start(version)
        current.fleet.announce()
        what = current.fleet.description
        report.say(f"Serving {what} and recording into {settings.run_dir}. Point the agent at it with:", "bold")
        report.say(f"  export OPENAI_BASE_URL={current.url}/v1")
        if learners := settings.train_agents:
            report.say(f"Only {', '.join(learners)} get the trained policy. Other callers get the base model.")
            known = current.store.get("agents_by_prompt", {}).values()
            if version.number and (unknown := [name for name in learners if name not in known]):
                report.warn(
                    f"{', '.join(unknown)} cannot be told by a system prompt. Send the header x-lightning-agent, "
                    "or call from inside `with lightning_rl.episode()`."
                )
        on_ready({"url": f"{current.url}/v1", "policy_version": version.number, "run_dir": str(settings.run_dir)})
        try:
            await current.supervised(asyncio.Event().wait())
        except run.CostReached as reached:
            report.warn(str(reached))
        finally:
            usage = current.store.tallies()["usage"]
            report.say("The run has used {input_tokens:,} + {output_tokens:,} tokens, for ${cost:.4f}.".format(**usage))
