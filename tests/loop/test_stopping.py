"""A request to stop is never lost."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from lightning_rl.system.processes import Service


def answer(self) -> int: ...


@pytest.mark.parametrize("turns_after_the_reply", range(4))
def test_a_stop_that_comes_together_with_a_services_reply_still_stops(tmp_path, turns_after_the_reply):
    async def stop_a_run():
        service = Service("learner", SimpleNamespace(), tmp_path, replies := asyncio.StreamReader(), Mock())

        async def run():
            await service.call(60, answer)
            await asyncio.sleep(1)

        task = asyncio.create_task(run())
        await asyncio.sleep(0.01)
        replies.feed_data(b'{"result": 1}\n')
        for _ in range(turns_after_the_reply):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task

    assert asyncio.run(stop_a_run()).cancelled()
