"""The asynchronous schedule, with episodes that finish when the test says so."""

import asyncio
from contextlib import closing

import pytest

from lightning_rl.config import Settings
from lightning_rl.episodes.task_sets import split
from lightning_rl.loop.schedule import Schedule
from lightning_rl.records import Episode, Phase, Status, Task
from lightning_rl.store import Store
from lightning_rl.store.state import Progress

TASKS = [Task(str(n), {"n": n}) for n in range(12)]


class Runner:
    def __init__(self, store, hold):
        self.store, self.hold, self.version = store, hold, 0

    async def group(self, task, group_id, phase, size, *_):
        episode = Episode(task_id=task.id, phase=phase, group_id=group_id, policy_version=self.version)
        self.store.add_episode(episode)
        await self.hold(episode)
        return [episode]


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path, create=True)) as opened:
        yield opened


def batches(store, staleness, steps, hold):
    """Each step's episodes, after checking the bound."""

    async def train():
        runner, progress, seen = Runner(store, hold), Progress(), []
        schedule = Schedule(Settings(staleness=staleness, steps=steps, batch_size=2), store, runner, TASKS, progress)
        for step in range(steps):
            seen.append([episode for (episode,) in await schedule.next_batch(step)])
            assert all(step - episode.policy_version <= staleness for episode in seen[-1])
            await asyncio.sleep(0.001)  # the learner's step
            progress.step = runner.version = step + 1
        await schedule.close()
        return seen

    return asyncio.run(asyncio.wait_for(train(), 60))


@pytest.mark.parametrize("staleness", [0, 1, 3])
def test_an_epoch_trains_every_task_once(store, staleness):
    seen = batches(store, staleness, 6, lambda _: asyncio.sleep(0))
    assert sorted(int(episode.task_id) for batch in seen for episode in batch) == list(range(12))
    assert max(step - episode.policy_version for step, batch in enumerate(seen) for episode in batch) == staleness


def test_an_episode_that_never_ends_holds_up_no_step_and_its_task_is_run_again(store):
    seen = batches(store, 2, 8, lambda episode: asyncio.sleep(600 if episode.group_id == "train/0" else 0.01))
    trained = [episode.group_id for batch in seen for episode in batch]
    assert len(trained) == len(set(trained)) == 16
    assert "train/0/1" in trained


def test_a_task_that_is_always_slow_is_still_trained(store):
    seen = batches(store, 1, 12, lambda episode: asyncio.sleep(0.6 if episode.task_id == "3" else 0.005))
    assert "3" in [episode.task_id for batch in seen for episode in batch]


def test_of_two_results_for_an_attempt_only_the_first_counts(store):
    first, second = (Episode(task_id="t", phase=Phase.TRAIN, group_id="g", attempt=n) for n in (0, 1))
    for episode in (first, second):
        store.add_episode(episode)
    assert store.end_episode(first.id, Status.OUTAGE)
    assert store.end_episode(second.id, Status.COMPLETED, answer="on time")
    assert not store.end_episode(first.id, Status.COMPLETED, answer="late")
    assert not store.end_episode(second.id, Status.COMPLETED, answer="twice")
    assert [(each.status, each.answer) for each in store.group("g")] == [("outage", None), ("completed", "on time")]


def test_the_split_follows_the_seed_and_keeps_twins_together():
    tasks = [Task(str(n), {"id": n, "question": n % 10}) for n in range(30)]
    train, held_out = split(tasks, Settings())
    assert (len(train), len(held_out)) == (24, 2)
    assert not {task.fields["question"] for task in train} & {task.fields["question"] for task in held_out}
    assert split(tasks, Settings())[1] == held_out != split(tasks, Settings(seed=1))[1]
