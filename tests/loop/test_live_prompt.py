"""`serve --learn --improve prompt`: what users' feedback may teach, whom it may reach, and how it is taken back."""

import urllib.request

import pytest

from support.command import eventually
from support.gateway import stored
from support.hosted import COLOURS, SYSTEM, HostedModel, fruit_project, fruit_tasks, text_of

LEARN = ["--learn", "--set", "live.batch_episodes=4", "--set", "live.settle_seconds=0"]
OPTED_IN = [*LEARN, "--improve", "prompt", "--set", "prompt.live_examples=true"]


@pytest.fixture
def model():
    with HostedModel() as made:
        yield made


def ask(served, question, scope=None, episode=None):
    messages, headers = [SYSTEM, {"role": "user", "content": question}], {"x-lightning-scope": scope} if scope else {}
    return served.chat(messages=messages, episode=episode, headers=headers, temperature=0)


def answer(served, question, scope=None):
    return ask(served, question, scope).json["choices"][0]["message"]["content"]


def correct(served, corrections, scope=None):
    """Their episodes end together, so that they are one batch. Returns their ids."""
    replies = {question: ask(served, question, scope) for question in corrections}
    ids = [reply.headers["x-lightning-episode"] for reply in replies.values()]
    for question, reply in replies.items():
        posted = {"response_id": reply.json["id"], "value": 0, "correction": corrections[question], "comment": "Wrong!"}
        assert served.post("/v1/rewards", posted).status == 200
    for episode in ids:
        served.post(f"/v1/episodes/{episode}/end", {})
    return ids


def right(kind):
    return {task["question"]: task["answer"] for task in fruit_tasks(kind)}


def decisions(project, count):
    return eventually(lambda: (made := project.status()["decisions"])[count - 1 :] and made)


def test_corrections_alone_teach_a_hosted_model_and_the_gate_refuses_wrong_ones(project, model):
    ending = fruit_project(project, held_out=("fresh", "big", "tiny"))
    with project.serve(*OPTED_IN, "--route", "*=openai/gpt-4o", *ending, env=model.env) as served:
        correct(served, right("ripe"))
        (promotion,) = decisions(project, 1)
        assert promotion["action"] == "promoted" and "a thousand against" in promotion["reason"]
        eventually(lambda: answer(served, "old plum") == "purple")

        correct(served, dict.fromkeys(right("ripe"), "black"))
        assert [(each["action"], each["served"]) for each in decisions(project, 2)[1:]] == [("rejected", 1)]
        assert answer(served, "old plum") == "purple"

        correct(served, right("small"))  # learning goes on without the poison
        decisions(project, 3)
        third = project.run("export", "run", "--format", "prompt", "--policy-version", 3).stdout
        assert (third.count("Example"), "black" in third) == (8, False)
    assert not any("Wrong!" in text_of(each) for each in model.requests)
    assert all(each["temperature"] == 0 for each in model.requests)  # nobody's replies are sampled for exploration


def test_without_consent_no_users_words_reach_another_and_their_episodes_wait(project, model):
    with project.serve(*LEARN, "--improve", "prompt", "--engine", model.url) as served:
        correct(served, right("ripe"))
        assert "--set prompt.live_examples=true" in served.process.log.read_text()
    assert project.status()["step"] == 0
    with project.serve(*OPTED_IN, "--engine", model.url):
        assert decisions(project, 1)[0]["action"] == "candidate"


def test_live_examples_are_redacted_stay_in_their_scope_and_go_with_their_episode(project, model):
    with project.serve(*OPTED_IN, "--engine", model.url, "--set", "redaction=patterns") as served:
        secrets = {f"quince {fruit} for ann@example.com": f"{COLOURS[fruit]}, ann@example.com" for fruit in COLOURS}
        episodes = correct(served, secrets, scope="acme")
        decisions(project, 1)
        project.run("promote", "run")

        assert answer(served, "old plum", "acme").startswith("purple")
        assert "quince" in text_of(model.requests[-1]) and "ann@" not in text_of(model.requests[-1])
        assert [answer(served, "old plum", scope) for scope in ("other", None)] == 2 * ["no idea"]

        assert ask(served, "old plum", "acme", episode="long").status == 200
        assert [ask(served, "old plum", scope, episode="long").status for scope in ("other", None)] == [400, 400]
        assert "adds nothing" in project.run("export", "run", "--format", "prompt", code=2).stderr
        assert "quince" in project.run("export", "run", "--format", "prompt", "--scope", "acme").stdout
        for episode in episodes:
            urllib.request.urlopen(urllib.request.Request(f"{served.url}/v1/episodes/{episode}", method="DELETE"))
        ask(served, "old plum", "acme", episode="long")
        answer(served, "old lime", "acme")
        assert [len(each["messages"]) for each in model.requests[-2:]] == [2, 2]
    assert not any(b"quince" in bytes(each["prompt_ids"]) for each in project.export())
    assert not any(b"quince" in file.read_bytes() for file in project.run_dir.rglob("*") if file.is_file())


def test_a_late_correction_mends_its_example_and_consent_can_be_withdrawn(project, model):
    flags = ["--engine", model.url, "--set", "live.batch_episodes=2"]
    with project.serve(*OPTED_IN, *flags) as served:
        episodes = correct(served, {"ripe plum": "blue", "ripe lime": "blue"})
        decisions(project, 1)
        for episode, colour in zip(episodes, ("purple", "green"), strict=True):
            target = {"response_id": stored(project, episode).calls[0].response_id, "name": "a second look"}
            served.post("/v1/rewards", target | {"value": 0, "correction": colour})
        eventually(lambda: project.status()["policy_version"] == 2)
        project.run("promote", "run")
        assert answer(served, "old plum") == "purple" and "blue" not in text_of(model.requests[-1])
    with project.serve("--set", "prompt.live_examples=false") as served:
        assert answer(served, "old plum") == "no idea"


def test_without_held_out_tasks_a_version_must_draw_fewer_corrections(project, model):
    with project.serve(*OPTED_IN, "--engine", model.url, "--set=gate.share=0.5") as served:
        correct(served, right("ripe"))
        decisions(project, 1)
        for number in range(120):  # the ids decide which version an episode gets
            fruit = list(COLOURS)[number % 4]
            reply = ask(served, f"old {fruit}", episode=f"user-{number}").json
            if reply["choices"][0]["message"]["content"] != COLOURS[fruit]:
                served.post("/v1/rewards", {"response_id": reply["id"], "value": 0, "correction": COLOURS[fruit]})
        for number in range(120):
            served.post(f"/v1/episodes/user-{number}/end", {})
        verdict = decisions(project, 2)[1]
    assert (verdict["action"], verdict["version"]) == ("promoted", 1) and "without a complaint 1.000" in verdict[
        "reason"
    ]


def test_a_correction_of_a_greedy_reply_trains_the_weights(project, model, tiny_model):
    flags = ["--model", tiny_model(), "--engine", model.url, "--set=preflight=false", "--set=live.explore=0"]
    model.adapters = {}
    with project.serve(*LEARN, *flags) as served:
        correct(served, right("ripe"))
        (step,) = eventually(lambda: project.status()["steps"])
    assert (step["policy_version"], step["corrections"], step["calls"]["trainable"]) == (1, 4, 0)
    assert step["tokens_packed"] > 0


@pytest.mark.parametrize(
    "words", [{"comment": 3}, {"correction": [1]}, {"correction": {"role": "user", "content": "Hi"}}], ids=str
)
def test_feedback_of_the_wrong_form_is_refused(gateway, words):
    reply = gateway.post("/v1/rewards", {"response_id": gateway.chat().json["id"], "value": 1, **words})
    assert reply.status == 400 and next(iter(words)) in reply.text
