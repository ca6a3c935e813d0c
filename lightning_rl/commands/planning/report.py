"""A plan as JSON, and as the lines that a person reads."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from lightning_rl.commands.planning import advice
from lightning_rl.commands.planning.findings import Findings
from lightning_rl.commands.planning.forecast import Forecast, total
from lightning_rl.config import Settings
from lightning_rl.engines.memory import Estimate
from lightning_rl.records import Json, Skip
from lightning_rl.system.logs import duration, figure
from lightning_rl.text import printable
from lightning_rl.versions import intervals
from lightning_rl.versions.tally import Tally


def as_json(found: Findings, forecast: Forecast, settings: Settings, memory: Estimate | None, spent: float) -> Json:
    samples, parts, by_task = found.samples, forecast.parts(), defaultdict[str, list[int]](list)
    for episode in samples:
        by_task[episode.task_id].append(found.passed([episode]))
    calls, whole = [call for episode in samples for call in episode.calls], total(*parts.values())
    is_priced = not any(call.skipped == Skip.HOSTED and call.cost is None and call.response for call in calls)
    outcomes, (will_learn, sentence) = Tally().add(samples).summary(), advice.verdict(found, settings)
    noise = found.gaps(same_replies=True)
    return {
        "will_learn": will_learn,
        "verdict": sentence,
        "recommended": [each._asdict() for each in advice.recommendations(found, settings, memory)],
        "trial": {
            "tasks": len(by_task),
            "episodes": len(samples),
            "failed": outcomes["failed"] + outcomes["timed_out"],
            "reward": outcomes["reward"],
            "pass_rate": found.pass_rate,
            "interval": intervals.of_mean(list(map(fmean, by_task.values())), [0.0, 1.0]),
            "greedy_pass_rate": found.greedy and found.passed(found.greedy.episodes) / len(found.greedy.episodes),
            "reference_chance": found.chance,
            "group_size": found.largest[0].group_size,
            "groups": sum(len(played.groups) for played in found.largest),
            "groups_with_signal": sum(played.with_signal for played in found.largest),
            "reward_tells_apart": advice.tells_answers_apart(found),
            "nonsense_passed": found.passed(found.nonsense),
            "identical_pairs": len(noise),
            "identical_pairs_scored_apart": sum(map(bool, noise)),
            "cost": spent,
        },
        "per_episode": {
            "calls": len(calls) / len(samples),
            "input_tokens": sum(call.input_tokens for call in calls) / len(samples),
            "output_tokens": sum(call.output_tokens for call in calls) / len(samples),
        },
        "run": {
            "steps": settings.steps,
            "group_size": settings.group_size,
            "imitation_steps": forecast.imitation_steps,
            "evaluations": forecast.evaluations,
            "seconds": whole.seconds,
            "seconds_by_part": {name: part.seconds for name, part in parts.items()},
            "cost": whole.cost if is_priced else None,
            "max_cost": settings.max_cost,
            "memory_gib": memory and {"engine": memory.engine, "learner": memory.learner, "device": memory.device},
        },
    }


def as_lines(plan: Json) -> str:
    lines = [f"{title:14}{text}" for title, text in (*_of_trial(plan["trial"], plan["per_episode"]), *_of_run(plan))]
    lines += ["", plan["verdict"]]
    lines += [f"  Add {shlex.join(each['flags'])}. {each['reason']}" for each in plan["recommended"]]
    if apart := plan["trial"]["identical_pairs_scored_apart"]:
        pairs = f"{apart} of {plan['trial']['identical_pairs']} pairs of episodes"
        lines.append(f"Warning: {pairs} with the same task and the same replies scored differently.")
    return printable("\n".join(lines))


def _of_trial(trial: Json, each: Json) -> Iterator[tuple[str, str]]:
    bounds = " (95% interval {:.0%} to {:.0%})".format(*trial["interval"]) if trial["interval"] else ""
    greedy = "" if trial["greedy_pass_rate"] is None else f", and {trial['greedy_pass_rate']:.0%} in an evaluation"
    failed = f", of which {trial['failed']} failed" if trial["failed"] else ""
    spent = f", for ${trial['cost']:.4f}" if trial["cost"] else ""
    yield "Tried", f"{trial['episodes']} episodes of {trial['tasks']} tasks{failed}{spent}"
    yield "Pass rate", f"{trial['pass_rate']:.0%} of sampled attempts{bounds}{greedy}"
    yield "Mean reward", f"{figure(trial['reward'])} of sampled attempts"
    largest = f"{trial['groups']} largest groups, which had {trial['group_size']} episodes each"
    yield "Signal", f"in {trial['groups_with_signal']} of the {largest}"
    tells = {
        True: "tells answers apart",
        False: "does not tell answers apart",
        None: "scored every answer alike. Check that a right one would pass",
    }[trial["reward_tells_apart"]]
    lenient = trial["nonsense_passed"] and trial["reward_tells_apart"]
    yield (
        "The reward",
        tells + (f", but passed a nonsense reply on {trial['nonsense_passed']} tasks" if lenient else ""),
    )
    tokens = f"{each['input_tokens']:,.0f} input and {each['output_tokens']:,.0f} output tokens"
    yield "An episode", f"{each['calls']:.1f} calls, {tokens}"


def _of_run(plan: Json) -> Iterator[tuple[str, str]]:
    run = plan["run"]
    imitation = f", {run['imitation_steps']} of them guided" if run["imitation_steps"] else ""
    yield "The run", f"steps: {run['steps']}{imitation}; evaluations: {run['evaluations']}"
    parts = ", ".join(f"{name} {duration(value)}" for name, value in run["seconds_by_part"].items() if value >= 0.5)
    size = plan["trial"]["group_size"]
    caveat = f" (rough: scaled from groups of {size})" if size < run["group_size"] else ""
    yield "Time", f"about {duration(run['seconds'])}{caveat}: {parts}"
    if memory := run["memory_gib"]:
        needs = ", ".join(f"{memory[part]:.1f} GiB for the {part}" for part in ("engine", "learner") if memory[part])
        yield "Memory", f"about {needs}, on a device of {memory['device']:.0f} GiB"
    if run["cost"] is None:
        yield "Money", "unknown, since litellm has no price for the hosted model"
    elif run["cost"]:
        is_over = run["max_cost"] is not None and run["cost"] > run["max_cost"]
        yield "Money", f"about ${run['cost']:.{2 if run['cost'] >= 1 else 4}f}" + ", which is over --max-cost" * is_over
    else:
        yield "Money", "none for hosted models"
