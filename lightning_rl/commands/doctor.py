"""Preflight on its own, with no agent and no tasks."""

from lightning_rl.commands import improvers
from lightning_rl.commands.run import opened
from lightning_rl.config import Settings
from lightning_rl.engines import template
from lightning_rl.engines.memory import Estimate
from lightning_rl.errors import RunError
from lightning_rl.learning.preflight import Preflight
from lightning_rl.records import Json, PolicyVersion
from lightning_rl.system.logs import BOLD, log


def _describe_memory(memory: Estimate | None, is_measured: bool) -> None:
    if not memory:
        log.info("Memory: no estimate for this architecture")
        return
    log.info(f"Memory: {memory}. The learner can take calls of up to {memory.longest_call:,} tokens.")
    if not is_measured:
        log.info("For your agent's real lengths, give the --run-dir of an `eval` of it.")


async def doctor(settings: Settings, longest_call: int) -> Json:
    """`longest_call` is in tokens, and 0 if no call is on record."""
    folder = template.model_folder(settings.model) if settings.model else None
    would_download = not (folder and any(folder.glob("*.safetensors")))
    async with opened(
        settings, runs_agents=False, learns=True, must_fit=would_download, longest_call=longest_call
    ) as run:
        _describe_memory(run.memory, bool(longest_call))
        learner, description = await improvers.learner_and_engines(run, PolicyVersion(0), PolicyVersion(0))
        engines = []
        for replica in run.fleet.replicas:
            preflight = Preflight(run.settings, run.dir, run.fleet, replica.client, learner, description["vocabulary"])
            problem = replica.problem
            try:
                await preflight.check()
            except RunError as error:
                problem = str(error)
            findings = preflight.findings
            log.info(f"The engine at {replica.client.url}", extra=BOLD)
            for passed in findings.passed:
                log.info(f"  ok    {passed}")
            for label, text in (("note", findings.tools_problem), ("FAIL", problem)):
                if text:
                    log.warning(f"  {label}  {text}")
            engines.append(
                {
                    "url": replica.client.url,
                    "passed": findings.passed,
                    "tools": findings.tools_problem,
                    "problem": problem,
                }
            )
    return {"ok": not any(engine["problem"] for engine in engines), "learner": description, "engines": engines}
