"""Guided training, with a real learner and mostly a scripted engine."""

import importlib.util

import pytest

from lightning_rl.config import Settings
from lightning_rl.episodes.task_sets import split
from lightning_rl.gateway.guiding import with_examples
from lightning_rl.loop.run_length import RunLength
from lightning_rl.records import Task
from lightning_rl_plugins.guides.reference import reference
from support import require
from support.scripted import ScriptedEngine
from support.scripts import question

TOOL_AGENT = """
import sys, json, openai
client, messages = openai.OpenAI(), [{"role": "user", "content": sys.argv[1]}]
tools = [{"type": "function", "function": {"name": "double", "parameters": {"type": "object"}}}]
with client.chat.completions.stream(model="m", messages=messages, tools=tools) as stream:
    reply = stream.get_final_completion().choices[0].message
result = None
for call in reply.tool_calls or []:
    result = str(2 * json.loads(call.function.arguments)["n"])
    asked = {"id": call.id, "type": "function", "function": {"name": "double", "arguments": call.function.arguments}}
    messages.append({"role": "assistant", "tool_calls": [asked]})
    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    client.chat.completions.create(model="m", messages=messages, tools=tools)
print(result)
"""


def test_failed_tasks_are_guided_until_they_are_solved_and_held_out_ones_never(project, engine, scripted_training):
    engine.script = lambda body: "42" if "-v3-" in body["model"] else "no"
    hints = ["42", "42", ["41", "42"], "wrong", None]
    project.tasks([{"question": f"q{n}", "answer": "42", "hint": hint} for n, hint in enumerate(hints)])
    project.tasks([{"id": "0", "question": "held q0", "answer": "42", "hint": "42"}], "held.jsonl")
    flags = ["--reference", "Hint", "--eval-tasks", "held.jsonl", "--batch-size", 5, "--set=evaluation.every=1"]
    result = project.run(*scripted_training, *flags, "--steps", 3, "--json", *project.agent())
    steps, episodes = result.json["steps"], project.export("episodes")

    # The first step finds that everything fails, so the next ones run no whole groups.
    assert [(step["episodes"], step["guided"], step["reward"]) for step in steps] == [(20, 3, 0), (4, 3, 0), (3, 3, 0)]
    assert steps[2]["imitation_loss"] < steps[0]["imitation_loss"] and steps[0]["logprob_gap"] is None
    assert [entry["reward"] for entry in result.json["evals"]] == [0, 0, 0, 1]
    held_out = [body["messages"] for body in engine.requests if "held" in str(body["messages"])]
    assert held_out == [[{"role": "user", "content": "held q0"}]] * 4
    guided = [(line["phase"], line["answer"]) for line in episodes if line["guide"]]
    assert sorted(guided) == [("train", answer) for answer in ("41", "42", "42", "42", "wrong")]  # each ran once
    assert result.json["calls"]["skipped"] == {"guidance_rejected": 2} and "The reward rejects" in result.stderr
    lines = project.export("transitions", "--credit", "grpo")
    assert {(line["advantage"], *line["logprobs"]) for line in lines if line["guided"]} == {(None,)}


def test_a_similar_tasks_success_is_a_hint_for_the_engine_and_never_in_what_is_trained(
    project, engine, scripted_training
):
    def script(body):
        return "42" if len(body["messages"]) > 1 or question(body).startswith("easy") else "no"

    engine.script = script
    project.tasks([{"question": text, "answer": "42"} for text in ("easy river", "easy lake", "hard lake")])
    project.tasks([{"question": "held lake", "answer": "42"}], "held.jsonl")
    flags = ["--set=guidance=similar", "--eval-tasks", "held.jsonl", "--batch-size", 3, "--json"]
    status = project.run(*scripted_training, *flags, *project.agent()).json
    (hinted,) = [body["messages"] for body in engine.requests if len(body["messages"]) > 1]
    assert [message["content"] for message in hinted] == ["easy lake", "42", "hard lake"]
    (line,) = [line for line in project.export() if line["guided"]]
    assert (line["messages"], line["prompt_ids"], line["logprobs"]) == (hinted[-1:], [], [])
    (step,) = status["steps"]
    unhinted = "<user\nhard lake>\n<assistant\n"  # a character for each of the tiny model's tokens
    assert (step["guided"], step["reward"], step["tokens_sent"]) == (1, pytest.approx(2 / 3), len(unhinted + "42>"))
    assert [entry["reward"] for entry in status["evals"]] == [0, 0]


def test_a_task_that_was_solved_before_goes_on_from_half_of_that_episode(project, engine, scripted_training):
    def script(body):
        has_forgotten = "-v1-" in body["model"] and len(body["messages"]) == 1
        return (
            "lost" if has_forgotten else next(replies) if len(body["messages"]) == 1 else body["messages"][1]["content"]
        )

    engine.script, replies = script, iter(["42", "no"])
    project.tasks(1)
    agent = project.agent("print(ask(sys.argv[1], ask(sys.argv[1]), 'Sure?'))")
    flags = [*scripted_training, "--set=guidance=earlier", "--batch-size", 1, "--group-size", 2, "--json"]
    project.run(*flags, *agent)
    steps = project.run(*flags, "--steps", 2, *agent).json["steps"]  # the success is found again after a resume
    assert [(step["reward"], step["guided"]) for step in steps] == [(0.5, 0), (0, 1)]
    assert [(line["guided"], line["response"]["content"]) for line in project.export()[-2:]] == [
        (True, "42"),
        (False, "42"),
    ]


def test_a_teachers_server_plays_each_training_task_once_also_across_a_resume(project, engine, scripted_training):
    engine.script = lambda body: "no"
    project.tasks(3)
    project.tasks([{"question": "held", "answer": "42"}], "held.jsonl")
    with ScriptedEngine(lambda body: "no" if question(body) == "q2" else "42") as teacher:
        flags = [*scripted_training, "--teacher", teacher.url, "--eval-tasks", "held.jsonl", "--batch-size", 3]
        project.run(*flags, "--steps", 2, *project.agent())
        result = project.run(*flags, "--steps", 3, "--json", *project.agent())
    assert sorted(map(question, teacher.requests)) == ["q0", "q1", "q2"]
    assert [(step["guided"], step["reward"]) for step in result.json["steps"]] == [(2, 0)] * 3
    assert "The reward rejects the teacher of task 2" in result.stderr
    assert not any(line["response_ids"] + line["prompt_ids"] for line in project.export() if line["guided"])


def test_under_new_conditions_the_teacher_is_asked_again_only_where_its_stored_replies_fail(
    project, engine, scripted_training
):
    engine.script = lambda body: "no"
    project.tasks(3)
    project.tasks([{"question": "held", "answer": "42"}], "held.jsonl")
    with ScriptedEngine(lambda body: "no" if question(body) == "q2" else "42") as teacher:
        flags = [*scripted_training, "--teacher", teacher.url, "--eval-tasks", "held.jsonl", "--batch-size", 3]
        project.run(*flags, *project.agent())
        result = project.run(*flags, "--steps", 2, "--max-tokens", 99, "--json", *project.agent())
    assert sorted(map(question, teacher.requests)) == ["q0", "q1", "q2", "q2"]
    assert [step["guided"] for step in result.json["steps"]] == [2, 2]


def test_a_hosted_teacher_stops_at_max_cost_and_the_run_goes_on(project, engine, scripted_training):
    require(importlib.util.find_spec("litellm"), "litellm")
    engine.script = lambda body: "no"
    project.tasks(7)
    with ScriptedEngine() as provider:
        provider.adapters = {"gpt-4o": None}
        env = {"OPENAI_BASE_URL": f"{provider.url}/v1", "OPENAI_API_KEY": "sk-the-providers-secret"}
        flags = ["--teacher", "openai/gpt-4o", "--max-cost", 0.0002, "--steps", 3, "--json"]
        result = project.run(*scripted_training, *flags, *project.agent(), env=env)
    assert len(provider.requests) == 2 and 0.0002 <= result.json["usage"]["cost"] < 0.0003
    assert [step["guided"] for step in result.json["steps"]] == [2, 2, 2] and "plays no more tasks" in result.stderr


def test_a_local_teacher_with_the_same_tokenizer_is_imitated_and_distilled(project, tiny_model):
    project.tasks(1)
    project.write("reward.py", "def by_teacher(episode): return bool(episode.guide)")
    flags = ["--model", tiny_model(), "--teacher", tiny_model(seed=1), "--reward", "reward.py:by_teacher"]
    flags += ["--tasks", "tasks.jsonl", "--steps", 12, "--batch-size", 1, "--group-size", 2, "--max-tokens", 4]
    step, *_, last = project.run("train", *flags, "--json", *project.agent()).json["steps"]
    assert (last["episodes"], last["distilled"]) == (2, 2)  # imitation is over, and the source `earlier` guides
    assert (step["guided"], step["distilled"], step["groups_with_signal"], step["masked"]) == (1, 2, 0, 0)
    assert step["grad_norm"] > 0 and step["logprob_gap"] < 1e-2


def test_examples_follow_the_opening_that_they_share_with_the_conversation():
    def chat(*texts):
        return [{"role": "system" if text.startswith("S") else "user", "content": text} for text in texts]

    solved = [chat("S", "shot", "a", "A"), chat("S", "shot", "b", "B")]
    assert with_examples(chat("S", "shot", "c"), solved) == chat("S", "shot", "a", "A", "b", "B", "c")
    assert with_examples(chat("S2", "c"), [chat("S1", "a", "A")]) == chat("S2", "a", "A", "c")
    assert with_examples(chat("S", "a"), [chat("S", "a", "A")]) == chat("S", "a", "A", "a")
    assert with_examples(chat("S", "a"), []) == chat("S", "a")


@pytest.mark.parametrize(
    ("tasks", "guided", "steps"), [(40, 0, 20), (526, 0, 66), (10_000, 0, 100), (526, 526, 27), (526, 52, 70)]
)
def test_the_default_length_of_a_run_follows_its_tasks(tasks, guided, steps):
    assert RunLength(tasks, guided, characters=100, batch_size=8).default_steps == steps


@pytest.mark.parametrize(("characters", "episodes"), [(80, 2112), (250, 1200), (5000, 480)])
def test_a_default_run_imitates_fewer_of_longer_tasks_and_steps_scale_that(characters, episodes):
    length = RunLength(10_000, 10_000, characters, batch_size=8)
    assert length.imitation_budget(length.default_steps, hopeless=0) == episodes
    assert length.imitation_budget(3 * length.default_steps, hopeless=0) == 3 * episodes
    assert length.imitation_budget(100_000, hopeless=1000) == 4 * 9000


def test_a_policy_that_succeeds_gets_no_guidance(project, engine, scripted_training):
    project.tasks(5)
    result = project.run(*scripted_training, "--reference", "answer", "--steps", 2, "--json", *project.agent())
    assert [(step["episodes"], step["guided"]) for step in result.json["steps"]] == [(8, 0)] * 2
    assert not any(line["guide"] for line in project.export("episodes"))


def test_success_above_sets_the_mark_and_imitation_is_never_refilled(project, engine, scripted_training):
    engine.script = lambda body: "no"
    project.tasks([{"question": "q", "answer": "42"}, {"question": "long " * 99, "answer": "42"}])
    project.tasks([{"question": "held", "answer": "42"}], "held.jsonl")
    project.write("reward.py", "def cost(answer): return -2")  # beside the reward `exact`
    flags = ["--reward", "reward.py:cost", "--reference", "answer", "--set=success_above=-1.5", "--max-context", 99]
    flags += ["--set=selection=refill", "--set=methods.refill.rounds=2", "--eval-tasks", "held.jsonl"]
    flags += ["--steps", 2, "--json"]
    result = project.run(*scripted_training, *flags, *project.agent())
    assert [(step["episodes"], step["guided"]) for step in result.json["steps"]] == [(16, 4), (2, 2)]
    assert result.json["calls"]["skipped"]["context_length_exceeded"] == 1
    assert [line["reward"] for line in project.export("episodes") if line["guide"]] == [-1, -1]


def test_rejected_references_are_the_finding_and_are_trained_once_the_mark_is_lowered(
    project, engine, scripted_training
):
    engine.script = lambda body: "no"
    project.tasks([{"question": f"q{n}", "answer": "42 43 44 45", "hint": "42"} for n in range(2)])
    project.tasks([{"question": "q0", "answer": "42 43 44 45"}], "held.jsonl")
    flags = [*scripted_training, "--reference", "hint", "--eval-tasks", "held.jsonl", "--json"]
    flags[flags.index("exact")] = "f1"
    first = project.run(*flags, "--steps", 2, *project.agent())
    assert "1 held-out tasks are also training tasks" in first.stderr and "Try --reference" not in first.stderr
    assert "guided episodes that the reward rejected" in project.run("status", project.run_dir).stdout
    status = project.run(*flags, "--steps", 3, "--set=success_above=0.3", *project.agent()).json
    assert (status["steps"][-1]["episodes"], status["steps"][-1]["guided"]) == (2, 2)
    assert (status["policy_version"], status["calls"]["skipped"]) == (1, {})


def test_a_task_is_held_out_together_with_its_twin_that_has_a_reference():
    tasks = [Task(f"{n}{hint}", {"question": f"q{n}", "hint": hint}) for n in range(40) for hint in ("", "42")]
    sides = [{task.fields["question"] for task in side} for side in split(tasks, Settings(reference="Hint"))]
    assert (len(sides[0]), len(sides[1]), sides[0] & sides[1]) == (32, 8, set())


def test_imitation_that_yields_nothing_gives_way_to_groups_and_is_not_exported(project, engine, scripted_training):
    engine.script = lambda body: "no"
    project.tasks([{"question": "q", "answer": "42 43 44 45", "hint": "42"}])
    agent = project.agent("print(ask(sys.argv[1]), ask('Go on'))")
    flags = ["--reward", "f1", "--reference", "hint", "--batch-size", 1, "--steps", 3, "--json"]
    steps = project.run(*scripted_training, *flags, *agent).json["steps"]
    assert [(step["episodes"], step["guided"]) for step in steps] == [(4, 0), (1, 0), (4, 0)]
    assert max(line["reward"] for line in project.export("episodes")) == pytest.approx(1 / 3)
    assert project.run("export", project.run_dir, "--format", "sft", code=None).stdout == ""


def test_a_reference_can_call_a_tool_which_really_runs_and_the_policy_goes_on(project, engine, scripted_training):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "double", "arguments": {"n": 21}}}]}
    project.tasks([{"question": "q", "answer": "42", "reference": [call]}])
    project.write("agent.py", TOOL_AGENT)
    flags = ["--reference", "reference", "--batch-size", 1, "--group-size", 2, "--json"]
    (step,) = project.run(*scripted_training, *flags, "--", "python", "agent.py", "{question}").json["steps"]
    first, second = [line for line in project.export() if line["episode_reward"] == 1]
    assert (first["guided"], second["guided"], second["messages"][-1]["content"]) == (True, False, "42")
    assert step["guided"] == 1 and step["tokens_sent"] > len(second["prompt_ids"]) + len(second["response_ids"])


def test_a_reference_that_no_task_has_is_refused_by_name(project, scripted_training):
    project.tasks(3)
    refused = project.run(*scripted_training, "--reference", "answr", *project.agent(), code=2)
    assert "Did you mean 'answer'?" in refused.stderr and not project.run_dir.exists()
    refused = project.run(*scripted_training, "--set=guidance=reference", *project.agent(), code=2)
    assert "Give --reference too" in refused.stderr


@pytest.mark.parametrize(
    ("given", "replies"),
    [
        (None, []),
        (" ", []),
        (7, [["7"]]),
        (["a", "b"], [["a"], ["b"]]),
        ('[{"role": "assistant", "content": [{"type": "text", "text": "a"}]}]', [["a"]]),
        ({"role": "assistant", "content": 7}, [["7"]]),
        ('["a",  "b"]', [['["a",  "b"]']]),
        ({"city": "Oslo"}, [['{"city": "Oslo"}']]),
        ([{"role": "assistant", "content": "a"}, {"role": "assistant", "content": "b"}], [["a", "b"]]),
    ],
)
def test_the_forms_of_a_reference(given, replies):
    assert [[reply["content"] for reply in each.replies] for each in reference(given)] == replies


@pytest.mark.parametrize("given", [{"role": "user", "content": "a"}, ["a", {"role": "assistant", "content": "b"}]])
def test_a_reference_that_is_not_the_assistants_alone_is_refused(given):
    with pytest.raises(ValueError):
        reference(given)
