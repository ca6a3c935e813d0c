"""What `export` writes from a stored run."""

import os
import shutil
import stat
from argparse import Namespace
from contextlib import closing
from pathlib import Path

import pytest

from lightning_rl.commands.export import export
from lightning_rl.observe.exports import LINES
from lightning_rl.records import Call, Episode, Phase, Reward, Status
from lightning_rl.store import Store
from support import loaded_by

STORED = Path(__file__).parents[1] / "compatibility/format-1"


@pytest.mark.parametrize("format", ["adapter", "merged"])
@pytest.mark.parametrize(("umask", "saved"), [(0o022, 0o600), (0o027, 0o644)])
def test_an_exported_model_follows_the_umask_whatever_the_runs_own_files_have(tmp_path, format, umask, saved):
    run_dir, out = shutil.copytree(STORED / "run", tmp_path / "run"), tmp_path / "out"
    for path in run_dir.rglob("*"):
        path.chmod(0o700 if path.is_dir() else saved)
    with closing(Store(run_dir)) as store:
        store.state.settings |= {"model": str(STORED / "model")}
    before = os.umask(umask)
    try:
        export(Namespace(run_dir=run_dir, format=format, out=out, policy_version=None, agent=None))
    finally:
        os.umask(before)
    assert list(out.glob("*.safetensors"))
    assert {stat.S_IMODE(file.stat().st_mode) for file in out.iterdir()} == {0o666 & ~umask}
    assert stat.S_IMODE(out.stat().st_mode) == 0o777 & ~umask


def test_a_reward_that_names_the_only_agent_is_the_episodes_reward_in_every_format(tmp_path):
    asked, reply = [{"role": "user", "content": "Hello"}], {"role": "assistant", "content": "Hi"}
    with closing(Store(tmp_path, create=True)) as store:
        for id in "ab":
            store.add_episode(Episode(id=id, task_id=id, group_id=id, phase=Phase.EVAL, status=Status.COMPLETED))
            store.add_calls([Call(episode_id=id, response_id=id, messages=asked, response=reply, agent="writer")])
            store.put_rewards(id, [Reward(1, "right", agent="writer")])
        lines = {name: list(each(store, agent=None, credit=None, min_reward=None)) for name, each in LINES.items()}
    assert [line["episode_reward"] for line in lines["transitions"]] == [1, 1]
    assert [line["reward"] for line in lines["episodes"]] == [1, 1]
    assert len(lines["sft"]) == 2


def test_an_export_loads_no_web_server():
    assert "aiohttp" not in loaded_by("lightning_rl.commands.export")
