"""What an episode's end and its rewards amount to."""

import pytest

from support.scripted import too_long
from support.scripts import question


@pytest.fixture
def evaluation(project, engine):
    project.tasks(2)
    return ["eval", "--engine", engine.url, "--tasks", "tasks.jsonl", "--json"]


@pytest.mark.parametrize(
    ("then", "fault", "reward"),
    [
        ("print(ask('short'))", None, 1),
        ("print(42)", None, 1),
        ("raise", "context_overflow", 0),
        ("ask('short'); raise", "crash", 0),
    ],
)
def test_too_long_a_prompt_fails_only_the_agent_that_dies_of_it(project, engine, evaluation, then, fault, reward):
    engine.script = lambda body: too_long() if question(body) == "long" else "42"
    agent = project.agent(f"try:\n    ask('long')\nexcept OSError:\n    {then}")
    project.run(*evaluation, "--reward", "exact", *agent, code=int(bool(fault)))
    assert {(line["fault"], line["reward"]) for line in project.export("episodes")} == {(fault, reward)}


@pytest.mark.parametrize(
    ("limit", "then"),
    [(["--max-calls", 3], "while True: ask('Sure?')"), (["--timeout", 5], "import time; time.sleep(600)")],
)
def test_an_episode_that_is_cut_off_can_be_scored_as_it_stands(project, evaluation, limit, then):
    project.write("reward.py", "def solved(workdir): return float((workdir / 'solution.txt').read_text() == '42')")
    agent = project.agent(f"open(sys.argv[2] + '/solution.txt', 'w').write(ask(sys.argv[1]))\n{then}")
    command = [*evaluation, "--reward", "reward.py:solved", *limit]
    failed = project.run(*command, *agent, "{workdir}", code=1)
    assert failed.json["reward"] == 0 and "--set score_unfinished=true" in failed.stderr
    assert project.run(*command, "--set", "score_unfinished=true", *agent, "{workdir}").json["reward"] == 1


def test_a_reward_that_names_the_only_agent_is_the_episodes_reward_everywhere(project, evaluation):
    project.write("reward.py", "def score(answer): return {'right@writer': 1}")
    agent = project.agent("print(ask(messages=[{'role': 'system', 'content': 'You are a writer.'}]))")
    result = project.run(*evaluation, "--reward", "reward.py:score", *agent).json
    assert (result["reward"], result["scored"], len(project.export("sft"))) == (1, 2, 2)
    assert [line["reward"] for line in project.export("episodes")] == [1, 1]
    assert [line["episode_reward"] for line in project.export()] == [1, 1]


def test_a_weight_or_a_plugins_setting_that_has_no_effect_is_named(project, evaluation):
    project.write("reward.py", "def score(answer): return {'right': 1, 'brief': -0.5}")
    flags = ["--set=reward_weights.breif=0", "--set=reward_weights.right=1", "--set=methods.tool-errors.wieght=1"]
    said = project.run(*evaluation, "--reward", "reward.py:score", *flags, *project.agent()).stderr
    assert "reward_weights.breif has no effect" in said and "Did you mean 'brief'?" in said
    assert "'tool-errors' is not in use" in said and "wieght" in said and "reward_weights.right" not in said


def test_a_misspelt_setting_of_a_plugin_with_a_plain_model_is_refused(project, evaluation):
    project.write(
        "scaled.py",
        """
        import pydantic, lightning_rl

        class Settings(pydantic.BaseModel):
            scale: float = 1

        @lightning_rl.hookimpl(specname="reward")
        def scaled(settings):
            return settings.scale
        """,
    )
    refused = project.run(
        *evaluation, "--reward", "scaled.py", "--set=methods.scaled.scael=2", *project.agent(), code=2
    )
    assert "Did you mean 'methods.scaled.scale'?" in refused.stderr


def test_verbose_says_what_became_of_each_episode(project, evaluation):
    said = [project.run(*evaluation, *flags, *project.agent()).stderr for flags in ([], ["--verbose"])]
    assert [text.count(": completed, reward") for text in said] == [0, 2]
