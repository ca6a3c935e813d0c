"""What `train` says at its end: the gain, what it cost, and what to do next."""

import shlex

from lightning_rl.config import Settings
from lightning_rl.observe import plot
from lightning_rl.store.history import Evaluation, RunStatus
from lightning_rl.system.logs import figure, log
from lightning_rl.versions.tally import added_expense, interval_text


def conclude(settings: Settings, status: RunStatus, conditions: str | None) -> None:
    """Only the evaluations under `conditions` can be compared."""
    assert settings.run_dir
    run_dir, status = settings.run_dir.absolute(), status.copy()
    evals = status["evals"] = [entry for entry in status["evals"] if entry.get("conditions") == conditions]
    folder, best = shlex.quote(str(run_dir)), status["best"]
    plot.save(status, run_dir / "reward.png")
    if evals:
        start = f"at step {evals[0]['step']}" if evals[0]["policy_version"] else "before"
        before, after, interval = figure(evals[0]["reward"]), figure(evals[-1]["reward"]), evals[-1].get("interval")
        gain = f"{before} {start}, {after} after{interval_text(interval)}"
        log.info(f"Held-out reward: {gain}.", extra={"style": "bold green"})
        if interval and before != after and status["policy_version"] and _includes(interval, evals[0]["reward"]):
            log.info(
                f"That change may be chance. Compare task by task with `lightning-rl compare {folder}`, "
                "or go on with more --steps."
            )
        if settings.improves_prompt and evals[-1]["policy_version"]:
            _report_additions(evals[0], evals[-1])
    if best and best["policy_version"] != status["policy_version"]:
        log.info(
            f"Version {best['policy_version']} did best on half of the held-out tasks, and has {figure(best['reward'])}"
            f"{interval_text(best['interval'])} on the other half. "
            f"To use it: lightning-rl promote {folder} {best['policy_version']}"
        )
    log.info(f"The curve: {run_dir / 'reward.png'}. Every episode: lightning-rl ui {folder}")
    if status["steps"] and not status["policy_version"]:
        log.warning(_why_unchanged(settings))
    elif status["policy_version"] and settings.improves_prompt:
        log.info(f"What is added to the prompt: lightning-rl export {folder} --format prompt")
    has_model = settings.model or settings.attached or settings.route
    log.info(
        f"Serve the result: lightning-rl serve --run-dir {folder}"
        + ("" if has_model else " --route '*=PROVIDER/MODEL'")
    )


def _includes(interval: list[float], reward: float | None) -> bool:
    return reward is not None and interval[0] <= reward <= interval[1]


def _report_additions(first: Evaluation, last: Evaluation) -> None:
    if expense := added_expense(first, last):
        log.info(expense)
    if "per_episode" in last and not last["per_episode"]["with_additions"]:
        log.warning(
            "Nothing was added to any held-out call. Examples are kept for each agent, whose name must be the same in "
            "every task, and are found by the user's message, which must differ from task to task."
        )


def _why_unchanged(settings: Settings) -> str:
    if not settings.improves_weights:
        advice = "--reference or --teacher can give it right answers." if not settings.guides else "See the warnings."
        return f"Nothing was found to add, so the prompt is as it was. {advice}"
    advice = "No guided call could be imitated." if settings.guides else "--reference or --teacher can guide it."
    return f"No step had any signal, so the model is as it was. {advice} `lightning-rl plan` tries what would help."
