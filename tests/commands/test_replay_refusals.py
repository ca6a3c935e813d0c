import asyncio
from contextlib import closing

import pytest

from lightning_rl.commands.replay import replay
from lightning_rl.config import Settings
from lightning_rl.errors import InputError
from lightning_rl.records import Episode, Phase
from lightning_rl.store import Store


@pytest.mark.parametrize(("phase", "words"), [(Phase.LIVE, "called `serve`"), (Phase.IMPORTED, "was imported")])
def test_an_episode_that_ran_elsewhere_is_refused_for_that_reason(tmp_path, phase, words):
    with closing(Store(tmp_path, create=True)) as store:
        store.add_episode(Episode(id="e", task_id="t", phase=phase))
    with pytest.raises(InputError, match=words):
        asyncio.run(replay(Settings(run_dir=tmp_path), "e", None))
