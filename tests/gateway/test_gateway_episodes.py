"""Which episode a call joins, its rewards, its end, and its replica."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.command import eventually
from support.gateway import CHAT, RESPONSES, begin_request, episode_of, question, stored
from support.scripted import Say, ScriptedEngine, refusal


def follow_up(text, reply):
    return [{"role": "user", "content": text}, reply, {"role": "user", "content": "And?"}]


def test_attribution_goes_by_path_header_trace_and_then_history(served):
    first = served.chat(text := secrets.token_hex(8))
    history, trace = follow_up(text, first.json["choices"][0]["message"]), secrets.token_hex(16)
    parent = {"traceparent": f"00-{trace}-{'1' * 16}-01"}
    both = parent | {"x-lightning-episode": "by-header"}

    assert episode_of(served.chat(messages=history, episode="by-path", headers=both)) == "by-path"
    assert episode_of(served.chat(messages=history, headers=both)) == "by-header"
    assert episode_of(served.chat(messages=history, headers=parent)) == trace
    assert episode_of(served.chat(messages=history, headers={"traceparent": "junk"})) == episode_of(first)
    assert episode_of(served.chat(text)) != episode_of(first)


def test_an_ambiguous_text_starts_a_new_episode(served):
    twins = [served.chat("twins") for _ in range(2)]
    reply = served.chat(messages=follow_up("twins", twins[0].json["choices"][0]["message"]))
    assert len({*map(episode_of, twins), episode_of(reply)}) == 3


def test_ids_tell_identical_conversations_apart(served):
    served.say(Say("Same.", [("now", "{}")]))
    for twin in [served.chat("same call") for _ in range(2)]:
        echoed = twin.json["choices"][0]["message"] | {"content": None}
        assert episode_of(served.chat(messages=follow_up("rewritten", echoed))) == episode_of(twin)
    served.say("Same.")
    for twin in [served.post(RESPONSES, question(RESPONSES, "same text")) for _ in range(2)]:
        reply = served.post(RESPONSES, question(RESPONSES, follow_up("same text", twin.json["output"][0])))
        assert episode_of(reply) == episode_of(twin)


def test_tasks_group_by_header_else_by_first_messages(served):
    named = {"x-lightning-task": "t1"}
    replies = [served.chat("a", headers=named), served.chat("b", headers=named), *map(served.chat, "aab")]
    groups = [stored(served.project, episode_of(reply)).group_id for reply in replies]
    assert [groups.index(group) for group in groups] == [0, 0, 2, 2, 4]


@pytest.mark.parametrize(
    ("headers", "name"),
    [
        ({"x-lightning-agent": "r%C3%A9dacteur", "baggage": "gen_ai.agent.name=other"}, "rédacteur"),
        ({"baggage": "user=1, gen_ai.agent.name=solver"}, "solver"),
        ({}, "sql-checker"),
    ],
)
def test_the_agent_is_named_by_header_baggage_or_system_prompt(served, headers, name):
    messages = [{"role": "system", "content": "You are a SQL checker. It is Monday."}, {"role": "user", "content": "?"}]
    assert served.calls(served.chat(messages=messages, headers=headers))[0].agent == name


def test_both_call_rewards_are_exported(served):
    for value in (0.25, -1):
        reply = served.chat(episode="row24")
        for sent in (99, value):
            assert served.post("/v1/rewards", {"response_id": reply.json["id"], "value": sent}).status == 200
    for name, value in (("correct", 5), ("correct", 1), ("format", 0.5)):
        served.post("/v1/rewards", {"episode_id": "row24", "name": name, "value": value})

    result = served.project.run("export", served.project.run_dir, "--format", "transitions", "--credit", "grpo")
    assert "ignores rewards given to single calls" in result.stderr
    lines = [line for line in served.project.export() if line["episode_id"] == "row24"]
    assert [(line["reward"], line["episode_reward"]) for line in lines] == [(0.25, 1.5), (-1, 1.5)]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b'{"episode_id": "nobody", "value": 1}', 404),
        (b'{"response_id": "chatcmpl-nobody", "value": 1}', 404),
        (b'{"value": 1}', 400),
        (b'{"episode_id": "unrewarded", "reward": 1}', 400),
        *((b'{"episode_id": "unrewarded", "value": %s}' % v, 400) for v in (b"NaN", b"1e999", b'"1"', b"true")),
    ],
)
def test_a_bad_reward_is_refused(served, body, status):
    served.chat(episode="unrewarded")
    assert served.post("/v1/rewards", body).status == status
    assert stored(served.project, "unrewarded").rewards == []


def test_an_episode_can_be_rewarded_and_ended_during_its_first_call(served):
    served.say(Say(delay=600))
    with begin_request(served, f"/e/early{CHAT}", question(CHAT)):
        eventually(lambda: served.engine.running)
        assert served.post("/v1/episodes/early/end", b"").status == 200
        assert served.post("/e/early/v1/rewards", {"value": 1}).status == 200
    eventually(lambda: stored(served.project, "early").calls)
    episode = stored(served.project, "early")
    assert (episode.status, episode.reward) == ("completed", 1)
    assert served.post("/v1/episodes/nobody/end", b"").status == 404


def test_an_episode_id_is_only_text(served):
    for reply in (served.chat(headers={"x-lightning-episode": "../x"}), served.chat(episode="..%2Fx")):
        assert episode_of(reply) == "../x"
    assert served.post("/v1/episodes/..%2Fx/end", b"").status == 200
    assert len(stored(served.project, "../x").calls) == 2
    assert not list(served.project.folder.parent.glob("x")) and not list(served.project.folder.rglob("x"))
    assert served.chat(episode="a%0D%0AInjected:%201").status == served.chat(episode="a" * 300).status == 400


def test_an_idle_episode_ends_but_not_while_it_waits_for_the_model(project, engine):
    with project.serve("--engine", engine.url, "--set", "idle_seconds=0.2", "--max-calls", 2) as served:
        served.chat(episode="busy")
        engine.script = lambda body: Say(delay=600 * (body["messages"][0]["content"] == "slow"))
        with begin_request(served, f"/e/busy{CHAT}", question(CHAT, "slow")):
            eventually(lambda: engine.running)
            before = stored(project, "busy").status
            served.chat(episode="idle")
            eventually(lambda: stored(project, "idle").status == "completed")
            assert stored(project, "busy").status == before
        assert served.post("/v1/rewards", {"episode_id": "idle", "value": 1}).status == 200
        assert served.chat(episode="idle").status == 200
        assert served.chat(episode="idle").json["error"]["code"] == "too_many_calls"


def test_replicas_keep_episodes_and_groups_and_stand_in_for_each_other(project):
    with (
        ScriptedEngine(lambda _: "one") as one,
        ScriptedEngine(lambda _: "two") as two,
        project.serve("--engine", one.url, "--engine", two.url) as served,
        ThreadPoolExecutor(4) as pool,
    ):

        def replica(episode, task):
            reply = served.chat(episode=episode, headers={"x-lightning-task": str(task)})
            return reply.json["choices"][0]["message"]["content"]

        homes = [replica(f"e{task}", task) for task in range(30)]
        assert set(homes) == {"one", "two"}
        assert list(pool.map(lambda task: replica(f"e{task}", task), range(30))) == homes
        assert [replica(f"sibling{task}", task) for task in range(30)] == homes

        task = homes.index("one")
        one.script = lambda _: refusal(500, "Out of memory.")
        assert replica(f"e{task}", task) == "two"
        one.script = lambda _: "one"
        assert replica(f"e{task}", task) == "two"
        two.stop()
        assert replica(f"e{task}", task) == "one"
        assert {call.skipped for call in stored(project, f"e{task}").calls} == {None}
        one.stop()
        assert served.chat().status == 503
