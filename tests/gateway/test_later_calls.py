"""A call that joins a live episode after it has ended, or while it is being ended."""

import asyncio
import math
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from lightning_rl.records import Episode, Phase, Reward, Skip
from lightning_rl.store import Store, live
from support.command import eventually
from support.gateway import stored


@pytest.fixture
def store(served):
    with closing(Store(served.project.run_dir)) as store:
        yield store


def end(served, name):
    assert served.post(f"/v1/episodes/{name}/end", {}).status == 200


@contextmanager
def ended_before_a_last_call(served, timing):
    """The episode's name. It has ended when the block begins, and its last call is answered after the block."""
    name, released = secrets.token_hex(8), []

    async def held(_):
        while not released:
            await asyncio.sleep(0.01)
        return "42"

    if timing != "during its first call":
        served.chat("One", name)
    if timing == "between calls":
        end(served, name)
    served.engine.script = held
    with ThreadPoolExecutor() as pool:
        last = pool.submit(served.chat, "That was wrong.", name)
        try:
            eventually(lambda: served.engine.running)
            end(served, name)
            yield name
        finally:
            released.append(True)
    assert last.result().status == 200


def awaits_the_judge(store, name):
    return name in [each.id for each in live.awaiting_step(store, 1000, math.inf, judged=False)]


TIMINGS = pytest.mark.parametrize("timing", ["between calls", "during a later call", "during its first call"])


@TIMINGS
def test_a_verdict_on_part_of_an_episode_is_dropped_and_posted_rewards_stay(served, store, timing):
    with ended_before_a_last_call(served, timing) as name:
        served.post("/v1/rewards", {"episode_id": name, "value": 0.5, "name": "thumbs"})
        store.put_rewards(name, [Reward(1.0, "judge", judge="a-model"), Reward(1.0, "by-a-plugin", judge="")])
        assert not awaits_the_judge(store, name)
    assert store.rewards(name) == [Reward(0.5, "thumbs")]
    assert awaits_the_judge(store, name) == (timing != "between calls")  # which opens it again
    end(served, name)
    assert awaits_the_judge(store, name)


@TIMINGS
def test_an_episode_that_the_judge_could_not_score_gets_another_try_with_all_its_calls(served, store, timing):
    with ended_before_a_last_call(served, timing) as name:
        store.update_episode(name, error="the verdict cannot be read", due=None)
        store.skip_episode(name, Skip.NO_REWARD)
    end(served, name)
    episode = stored(served.project, name)
    assert (episode.error, {call.skipped for call in episode.calls}) == (None, {None})
    assert awaits_the_judge(store, name)


@TIMINGS
def test_a_trained_episode_keeps_its_verdict_and_its_later_call_is_not_trained(served, store, timing):
    with ended_before_a_last_call(served, timing) as name:
        store.put_rewards(name, [verdict := Reward(1.0, "judge", judge="a-model")])
        store.update_episode(name, trained_step=1, due=None)
    episode = stored(served.project, name)
    assert (episode.rewards, episode.calls[-1].skipped) == ([verdict], Skip.REOPENED)


def test_each_kind_of_database_drops_the_verdict_and_admits_no_call_of_a_deleted_episode(empty_store):
    episode = Episode(task_id="t", phase=Phase.LIVE)
    assert live.admit_calls(empty_store, episode, [])
    empty_store.put_rewards(episode.id, [Reward(1.0, "judge", judge="a-model"), posted := Reward(0.5)])
    episode.turns = 1
    assert live.admit_calls(empty_store, episode, []) and empty_store.rewards(episode.id) == [posted]
    empty_store.delete_episodes([episode.id])
    assert not live.admit_calls(empty_store, episode, [])
