"""What `train` does when calls, agents or rewards go wrong. The learner is real, and the engine scripted."""

from collections import Counter

import pytest

from lightning_rl.gateway.requests import NEUTRAL
from support.scripted import Say, too_long
from support.scripts import in_turn, question
from support.tiny import END, TOKENIZER_SIZE, VOCABULARY

ONE_TASK = ["--batch-size", 1]
"""With one task there is nothing to hold out, so every episode is a training episode."""


def test_train_stops_at_once_without_token_ids(project, engine, scripted_training):
    engine.script = lambda _: Say(edit=lambda reply: reply["choices"][0].pop("token_ids"))
    project.tasks(8)
    assert "token_ids" in project.run(*scripted_training, *project.agent(), code=1).stderr
    assert len(engine.requests) == 1


def test_an_id_past_the_vocabulary_skips_only_its_own_call(project, engine, scripted_training):
    engine.script = in_turn(Say(ids=[TOKENIZER_SIZE + 3, END]), Say(ids=[VOCABULARY, END]), "no", "no")
    project.tasks(1)
    project.run(*scripted_training, *ONE_TASK, *project.agent())
    lines = {line["response_ids"][0]: line for line in project.export()}
    assert (lines[TOKENIZER_SIZE + 3]["skipped"], lines[VOCABULARY]["skipped"]) == (None, "out_of_vocabulary")
    assert lines[TOKENIZER_SIZE + 3]["advantage"] > 0
    assert project.status()["policy_version"] == 1


def test_a_call_too_long_for_the_learner_is_skipped_and_the_setting_named(project, engine, scripted_training):
    engine.script = in_turn("42", "no" * 200, "no", "no")
    project.tasks(1)
    ran = project.run(*scripted_training, *ONE_TASK, "--set", "learner.max_call_tokens=300", *project.agent())
    assert "300 tokens of learner.max_call_tokens" in ran.stderr
    status = project.status()
    assert (status["policy_version"], status["calls"]["skipped"]) == (1, {"too_long_to_train": 1})


def test_only_whole_replies_are_trained_and_failures_are_the_policys(project, engine, scripted_training):
    first = in_turn("42", Say("cut", [("f", '{"a": 6, "b')]), "overflow", Say("frag", finish="abort"))

    def script(body):
        if len(body["messages"]) == 1:
            return first(body)
        return too_long() if body["messages"][1]["content"] == "overflow" else "no"

    engine.script = script
    project.tasks(1)
    project.write(
        "agent.py",
        """
        import sys, openai
        messages, client = [{"role": "user", "content": sys.argv[1]}], openai.OpenAI()
        reply = client.chat.completions.create(model="m", messages=messages).choices[0].message
        if reply.content != "42":
            messages += [reply.model_dump(), {"role": "user", "content": "Again"}]
            reply = client.chat.completions.create(model="m", messages=messages).choices[0].message
        print(reply.content)
        """,
    )
    project.run(*scripted_training, *ONE_TASK, "--", "python", "agent.py", "{question}")
    trained = {line["response"]["content"]: line["advantage"] for line in project.export() if not line["skipped"]}
    assert trained.keys() == {"42", "cut", "overflow", "no"}
    assert trained["cut"] == trained["overflow"] < 0 < trained["42"]
    assert project.status()["calls"]["skipped"] == {"context_length_exceeded": 1, "engine_error": 1}
    assert Counter(line["fault"] for line in project.export("episodes")) == {None: 3, "context_overflow": 1}


def test_the_agents_own_temperature_and_seed_do_not_reach_training(project, engine, scripted_training):
    project.tasks(1)
    agent = project.agent("print(ask(sys.argv[1], temperature=0, top_p=0.1, seed=7, frequency_penalty=1))")
    result = project.run(*scripted_training, *ONE_TASK, "--set", "temperature=0.6", *agent)
    assert "at temperature 0.6, whatever the agent asks" in result.stderr
    wanted = NEUTRAL | {"temperature": 0.6}
    for fields in [*engine.requests, *(line["sampling"] for line in project.export())]:
        assert {name: fields[name] for name in wanted} == wanted
    seeds = sorted(body["seed"] for body in engine.requests)
    assert len(seeds) == 4
    assert all(seeds[i + 1] - seeds[i] > 128 for i in range(3))


def test_an_episode_without_a_reward_is_no_zero(project, engine, scripted_training):
    engine.script = in_turn("1", "0.5", "None", "float('nan')", "1 / 0")
    project.tasks(1)
    project.write("reward.py", "def score(answer): return eval(answer)")
    result = project.run(
        *scripted_training, *ONE_TASK, "--group-size", 5, "--reward", "reward.py:score", *project.agent()
    )
    lines = {line["response"]["content"]: line for line in project.export()}
    assert [lines.pop(text)["advantage"] for text in ("1", "0.5")] == pytest.approx([0.7071, -0.7071], abs=1e-4)
    assert {(line["advantage"], line["episode_reward"], line["skipped"]) for line in lines.values()} == {
        (None, None, "no_reward")
    }
    assert project.status()["calls"] == {"recorded": 5, "trainable": 2, "skipped": {"no_reward": 3}}
    assert "3 unscored" in result.stderr


def test_an_agent_that_cannot_start_shows_its_own_error(project, scripted_training):
    project.tasks(8)
    result = project.run(*scripted_training, *project.agent("import not_installed"), code=1)
    assert "No module named 'not_installed'" in result.stderr
    assert len(project.export("episodes")) == 1


def test_an_agent_that_calls_elsewhere_is_stopped_after_one_episode(project, scripted_training):
    project.tasks(8)
    result = project.run(*scripted_training, *project.agent("print(42)"), code=1)
    assert "OPENAI_BASE_URL" in result.stderr
    assert len(project.export("episodes")) == 1


def test_a_crash_on_the_reply_gets_the_failure_reward(project, engine, scripted_training):
    engine.script = in_turn("\x1b[2J[bold]{", "-1", "-3", "-2")
    project.tasks(1)
    project.write("reward.py", "def score(answer): return float(answer)")
    agent = project.agent("print(json.loads(ask(sys.argv[1])))")
    result = project.run(*scripted_training, *ONE_TASK, "--reward", "reward.py:score", *agent)
    (crashed,) = [line for line in project.export("episodes") if line["fault"]]
    assert (crashed["fault"], crashed["reward"]) == ("crash", -3)
    (step,) = project.status()["steps"]
    assert (step["failed"], step["outages"], step["scored"]) == (1, 0, 4)
    assert "JSONDecodeError" in result.stderr
    assert "\\x1b[2J[bold]{" in result.stderr
    assert "\x1b" not in result.stderr


def test_without_signal_the_tasks_go_on_and_the_weights_stay(project, engine, scripted_training):
    project.tasks(10)
    result = project.run(*scripted_training, "--steps", 3, "--json", *project.agent())
    assert (result.json["step"], result.json["policy_version"]) == (3, 0)
    assert len({question(body) for body in engine.requests if body["temperature"]}) == 6
    assert not (project.run_dir / "versions").exists()
    assert "No signal" in result.stderr
    assert "--group-size" in result.stderr


def test_steps_in_which_every_call_is_skipped_end_the_run(project, engine, scripted_training):
    engine.script = lambda _: Say(edit=lambda reply: reply["choices"][0]["logprobs"]["content"][0].update(logprob=None))
    project.tasks(1)
    result = project.run(*scripted_training, *ONE_TASK, "--steps", 10, *project.agent(), code=1)
    assert "4 bad_logprobs" in result.stderr
    assert project.status()["calls"] == {"recorded": 12, "trainable": 0, "skipped": {"bad_logprobs": 12}}


def test_a_frozen_agent_gives_no_gradient_and_keeps_the_base_model(project, engine, scripted_training):
    writer = in_turn("42", "no")
    engine.script = lambda body: (
        writer(body) if "writer" in question(body) else "a long verdict, which is never trained"
    )
    project.tasks(1)
    agent = project.agent(
        """
        print(ask(messages=[{"role": "system", "content": "You are a checker."}]))
        print(ask(messages=[{"role": "system", "content": "You are a writer."}]))
        """
    )
    result = project.run(*scripted_training, *ONE_TASK, "--steps", 2, "--train-agents", "writer", "--json", *agent)
    models = {
        name: [body["model"] for body in engine.requests if name in question(body)] for name in ("checker", "writer")
    }
    assert models["checker"] == ["scripted"] * 8
    assert models["writer"][-1] != "scripted"
    lines = {name: [line for line in project.export() if line["agent"] == name] for name in models}
    assert {(line["skipped"], line["advantage"], line["policy_version"]) for line in lines["checker"]} == {
        ("frozen_agent", None, 0)
    }
    # The learner computed the writer's prompt and its two replies, and nothing else.
    assert {step["tokens_packed"] for step in result.json["steps"]} == {len(lines["writer"][0]["prompt_ids"]) + 4}


def test_a_reward_function_that_always_raises_stops_the_run_before_any_step(project, scripted_training):
    project.tasks(50)
    project.write("reward.py", "def score(task):\n    return task['Answr']")
    result = project.run(*scripted_training, "--reward", "reward.py:score", *project.agent(), code=1)
    assert "KeyError: 'Answr' (reward.py, line 2)" in result.stderr
    assert (project.status()["step"], project.status()["evals"]) == (0, [])


def test_replies_under_a_grammar_are_trained_and_stay_out_of_the_gap(project, engine, scripted_training):
    engine.script = in_turn("42", "no")
    project.tasks(1)
    agent = project.agent("print(ask(sys.argv[1], response_format={'type': 'json_object'}))")
    (step,) = project.run(*scripted_training, *ONE_TASK, "--json", *agent).json["steps"]
    assert (step["logprob_gap"], step["grad_norm"] > 0) == (None, True)


def test_a_served_team_is_recognised_by_the_prompts_that_it_had_in_training(project, engine, scripted_training):
    engine.script = in_turn("42", "no")
    project.tasks(1)
    project.write(
        "agent.py",
        """
        import openai
        for name, prompt in (("checker", "Check it."), ("writer", "Write it.")):
            messages, headers = [{"role": "system", "content": prompt}], {"x-lightning-agent": name}
            reply = openai.OpenAI().chat.completions.create(model="m", messages=messages, extra_headers=headers)
            print(reply.choices[0].message.content)
        """,
    )
    project.run(*scripted_training, *ONE_TASK, "--train-agents", "writer", "--", "python", "agent.py")
    with project.serve() as served:
        for prompt in ("Check it.", "Write it."):
            served.chat(messages=[{"role": "system", "content": prompt}])
    assert ["-v1-" in body["model"] for body in engine.requests[-2:]] == [False, True]


def test_a_learner_that_gives_no_answer_in_time_is_stopped_and_the_setting_named(project, engine, scripted_training):
    engine.script = in_turn("42", "no")
    project.tasks(6)
    stopped = project.run(*scripted_training, "--set", "learner.timeout=1e-6", *project.agent(), code=1)
    assert "raise learner.timeout" in stopped.stderr
    assert project.run("train", "--set", "learner.timeout=600", "--json").json["policy_version"] == 1
