"""Preflight on its own, with no agent and no tasks."""

from lightning_rl.commands import run
from lightning_rl.config import Settings
from lightning_rl.errors import RunError
from lightning_rl.learning.preflight import Preflight
from lightning_rl.loop.steps import start_learning
from lightning_rl.records import Json, PolicyVersion
from lightning_rl.system.report import Report


async def doctor(settings: Settings, report: Report) -> Json:
    async with run.opened(settings, report, runs_agents=False, learns=True) as current:
        report.say(f"Memory: {current.memory or 'no estimate for this architecture'}")
        learner, description = await start_learning(current, PolicyVersion(0), PolicyVersion(0))
        engines = []
        for replica in current.fleet.replicas:
            preflight, problem = Preflight(current, learner, description["vocabulary"], replica.client), replica.problem
            try:
                await preflight.check()
            except RunError as error:
                problem = str(error)
            findings = preflight.findings
            report.say(f"The engine at {replica.client.url}", "bold")
            for passed in findings.passed:
                report.say(f"  ok    {passed}")
            for label, text in (("note", findings.tools_problem), ("FAIL", problem)):
                if text:
                    report.warn(f"  {label}  {text}")
            engines.append(
                {
                    "url": replica.client.url,
                    "passed": findings.passed,
                    "tools": findings.tools_problem,
                    "problem": problem,
                }
            )
    return {"ok": not any(engine["problem"] for engine in engines), "learner": description, "engines": engines}
