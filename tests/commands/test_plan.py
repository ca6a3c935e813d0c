"""What `plan` says of agents whose model is scripted, and the arithmetic of its forecast."""

import itertools
from dataclasses import replace

import pytest

from lightning_rl.commands.planning import advice, report
from lightning_rl.commands.planning.findings import Findings, Round, Update, replies
from lightning_rl.commands.planning.forecast import Forecast
from lightning_rl.config import Settings
from lightning_rl.loop.run_length import RunLength
from lightning_rl.records import Call, Episode, Fault, Phase, Reward, Status
from support.hosted import HostedModel, fruit_project


def plan(project, training, *more):
    return project.run("plan", *training[1:], "--run-dir", "run", "--seconds", 1e6, *more)


def test_with_no_success_it_says_no_and_finds_the_field_that_would_guide(project, engine, scripted_training):
    engine.script = lambda _: "no idea"
    project.tasks([{"question": f"q{n}", "answer": n, "topic": "sums", "said": f"So: {n}"} for n in range(10)])
    agent, before = project.agent("print(ask(sys.argv[1]).partition(': ')[2])"), set(project.folder.iterdir())
    said = plan(project, scripted_training, *agent).stdout
    assert "Plain RL will not learn: none of 29 attempts passed" in said and "can miss a rare success" in said
    assert "once in over a billion attempts" in said  # six tokens, of a random model
    assert "Add --reference said." in said and "The reward    tells answers apart" in said
    assert {path.name for path in set(project.folder.iterdir()) - before} == {"stderr-0.log"}


def test_with_mixed_groups_it_says_yes_and_times_the_learner(project, engine, scripted_training):
    answers = itertools.cycle(["42", "7", "7"])
    engine.script = lambda _: next(answers)
    project.tasks(20)
    project.write("run/notes.txt", "mine")
    result = plan(project, scripted_training, "--steps", 12, "--json", *project.agent()).json
    assert result["will_learn"] and not result["recommended"] and result["trial"]["groups_with_signal"]
    assert result["trial"]["group_size"] == 4 and result["per_episode"]["calls"] == 1
    run = result["run"]
    assert (run["steps"], run["evaluations"], run["cost"]) == (12, 3, 0) and run["memory_gib"]["learner"] > 1
    assert {name for name, seconds in run["seconds_by_part"].items() if not seconds} == {"guidance"}
    assert [path.name for path in project.run_dir.iterdir()] == ["notes.txt"]


def test_for_a_hosted_models_prompt_the_money_is_near_what_the_run_then_spends(project):
    flags = ["--improve", "prompt", "--route", "*=openai/gpt-4o", "--tasks", "tasks.jsonl", "--reference", "answer"]
    flags += ["--json", *fruit_project(project, ("ripe", "small", "big"), ("fresh", "old"))]
    with HostedModel() as model:
        planned = project.run("plan", "--batch-size", 4, "--seconds", 0, *flags, env=model.env).json
        spent = project.run("train", "--batch-size", 4, *flags, env=model.env).json
    assert planned["will_learn"] and "the reference solved 12 of 12" in planned["verdict"]
    assert (planned["run"]["steps"], planned["run"]["evaluations"]) == (spent["step"], len(spent["evals"]))
    assert planned["run"]["cost"] == pytest.approx(spent["usage"]["cost"], rel=0.25)
    assert "Money         about $0.0" in report.as_lines(planned)


def test_an_agent_that_calls_no_model_stops_the_trial_and_its_logs_stay(project, engine):
    project.tasks(5)
    flags = ["--improve", "prompt", "--engine", engine.url, "--tasks", "tasks.jsonl", "--reward", "exact"]
    result = project.run("plan", *flags, *project.agent("print(42)"), env={"TMPDIR": str(project.folder)}, code=1)
    (kept,) = project.folder.glob("lightning-rl-plan-*")
    assert "made no model call" in result.stderr and str(kept) in result.stderr


def prompt_plan(project, engine, *more):
    """It starts no learner."""
    project.tasks(8)
    flags = ["--improve", "prompt", "--engine", engine.url, "--tasks", "tasks.jsonl", "--batch-size", 3]
    return project.run("plan", *flags, "--seconds", 0, "--json", *more).json


def test_a_crash_is_the_verdict_and_a_reference_is_advised_only_if_it_ends_the_crash(project, engine):
    engine.script = lambda _: "no idea"
    broken = prompt_plan(project, engine, "--reward", "exact", *project.agent("ask(sys.argv[1]); {}['result']"))
    assert broken["verdict"].startswith("The agent failed in 7 of 7 attempts, most often with: KeyError: 'result'\n")
    assert broken["will_learn"] is False and not broken["recommended"] and "--seconds" not in broken["verdict"]

    sound = prompt_plan(project, engine, "--reward", "exact", *project.agent("print(int(ask(sys.argv[1])))"))
    assert "ValueError: invalid literal" in sound["verdict"] and "replies are the likely cause" in sound["verdict"]
    assert [each["flags"] for each in sound["recommended"]] == [["--reference", "answer"]]


DICE = """
import random

def roll(episode):
    return (episode.member + ord(episode.group_id[-1])) % 2 + random.Random(episode.group_id).random() / 10
"""


def test_a_reward_that_is_pure_noise_gives_no_signal(project, engine):
    engine.script = lambda _: "42"
    project.write("dice.py", DICE)
    result = prompt_plan(project, engine, "--reward", "dice.py:roll", *project.agent())
    trial = result["trial"]
    assert trial["groups_with_signal"] == 0 and trial["identical_pairs_scored_apart"] == trial["identical_pairs"] >= 6
    assert result["will_learn"] is False and "mostly noise" in result["verdict"] and not result["recommended"]
    assert "does not tell answers apart" in (said := report.as_lines(result)) and "scored differently" in said


def episode(reward, reply=None, tokens=10, finish="stop"):
    """Alone it takes 2 s, all in its one call."""
    reply = reply or f"{reward!s:10}"
    call = Call(episode_id="", response_id="", messages=[], response={"content": reply}, started=0, ended=2)
    call.output_tokens, call.finish_reason = tokens, finish
    made = Episode(task_id="", phase=Phase.TRAIN, status=Status.COMPLETED, calls=[call], started=0, ended=2)
    made.reward, made.rewards = reward, [] if reward is None else [Reward(reward)]
    return made


def trial(pairs, nonsense=0, **more):
    """Eight pairs, which take 2 s together and half a second each."""
    groups = [[episode(reward, **more) for reward in pair] for pair in itertools.islice(itertools.cycle(pairs), 8)]
    mixed = sum(len({each.reward for each in group}) > 1 for group in groups)
    played = Round(groups, 10, 0, mixed, mixed)
    return Findings(30, groups[0][0], {}, sampled=[played], nonsense=[episode(nonsense, "hum")])


@pytest.mark.parametrize(
    ("tokens", "limit", "is_the_agents"), [(8, 8, True), (64, 64, False), (20, 64, False), (20, None, False)]
)
def test_replies_cut_by_the_agents_own_limit_are_told_from_those_cut_by_ours_or_the_context(
    tokens, limit, is_the_agents
):
    found = trial([(0, 0)], finish="length", tokens=tokens)
    for attempt in found.attempts:
        attempt.calls[0].sampling = {"max_tokens": limit} if limit else {}
    said = advice.verdict(found, Settings(group_size=8, max_tokens=64)).sentence
    assert ("The agent's own token limit cut off 100% of the replies" in said) == is_the_agents


def failing(found):
    """Those that scored 0 ran out of time."""
    for each in found.attempts:
        if not each.reward:
            each.status, each.fault, each.error = Status.TIMED_OUT, Fault.TIMEOUT, "took too long"
    return found


def noisy(*scores):
    """The same reply to another task had these scores."""
    repeated = [episode(score, "hum") for score in scores]
    for each in repeated:
        each.task_id = "another"
    return replace(trial([(0, 1)]), repeated=repeated)


def test_replies_are_the_same_whatever_the_ids_of_their_tool_calls():
    def calling(name, call_id):
        made = episode(0)
        made.calls[0].response = {"tool_calls": [{"id": call_id, "function": {"name": name, "arguments": "{}"}}]}
        return replies(made)

    assert calling("add", "1") == calling("add", "2") != calling("sub", "1")


@pytest.mark.parametrize(
    ("found", "will_learn", "words", "flags"),
    [
        (trial([(0, 0)]), False, "--seconds 300", ["--teacher MODEL"]),
        (replace(trial([(0, 0)]), chance=0.002), None, "once in 500 attempts", ["--teacher MODEL"]),
        (replace(trial([(0, 0)]), chance=1e-8), False, "once in 100,000,000 attempts", ["--teacher MODEL"]),
        (trial([(0, 0), (1, 1)]), None, "may not learn", ["--teacher MODEL", "--improve prompt"]),
        (trial([(1, 1)]), False, "harder tasks", []),
        (trial([(1, 1)], nonsense=1), False, "passes anything", []),
        (trial([(None, None)]), False, "scored none", []),
        (failing(trial([(0, 0)])), False, "with: The agent took too long", ["--timeout 120"]),
        (failing(trial([(None, None)])), False, "failed in 17 of 17", ["--timeout 120"]),
        (failing(trial([(0, 0), (0, 1)])), True, "failed in 13 of 17", ["--timeout 120"]),
        (noisy(0, 0.01), True, "Plain RL will learn:", []),
        (noisy(*[0, 1] * 20), None, "mostly noise", []),
        (replace(trial([(0, 1)]), greedy=Round([[episode(1)]] * 8, 1, 0)), True, "little room to rise", []),
        (trial([(0.1, 0.3)]), True, "Plain RL will learn:", []),
        (trial([(0, 1), *[(0, 0)] * 7]), True, "slowly", []),
        (trial([(0, 1)], finish="length"), True, "will learn", []),
        (trial([(0, 1)], finish="length", tokens=64), True, "will learn", ["--max-tokens 128"]),
    ],
)
def test_the_verdict_and_the_flags_follow_the_trial(found, will_learn, words, flags):
    settings = Settings(group_size=8, max_tokens=64, timeout=60)
    verdict = advice.verdict(found, settings)
    assert verdict.will_learn is will_learn and words in verdict.sentence
    assert [" ".join(each.flags) for each in advice.recommendations(found, settings, None)] == flags


def seconds(found, guided=0, **settings):
    forecast = Forecast(found, Settings(group_size=8, **settings), RunLength(96, guided, 50, 8), 64, at_once=64)
    return {name: pytest.approx(part.seconds) for name, part in forecast.parts().items()}


def test_the_forecast_scales_the_work_and_not_the_wait():
    found = trial([(0, 1)])
    found.update = Update({"learner_seconds": 4}, seconds=5, cost=0, has_changed=True)
    step = 2 + 64 * 0.5
    assert seconds(found, steps=20) == {
        "start": 30,
        "evaluations": 3 * step,
        "attempts": 20 * step,
        "guidance": 0,
        "learning": 20 * (1 + 4 * 4),
    }
    assert seconds(trial([(0, 0)]), steps=20)["evaluations"] == step  # its one version is evaluated once


def test_a_guided_run_plays_each_reference_once_and_then_replies_as_briefly():
    found = trial([(0, 0)])
    found.guided, found.guided_tasks = Round([[episode(1, "short", tokens=0)]] * 12, 1.2, 0), 12
    found.imitation = Update({"learner_seconds": 3}, seconds=3, cost=0, has_changed=True)
    parts = seconds(found, guided=96, steps=6)  # one of attempts, and five of imitation
    assert parts["guidance"] == 96 * 0.1
    assert parts["learning"] == (8 + 5 * 96) * 3 / 12
    assert parts["evaluations"] == (2 + 64 * 0.5) + (1 + 64 * 0.3)
