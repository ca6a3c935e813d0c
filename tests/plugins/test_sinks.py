"""Each sink writes through the real library, offline, and that library's own format is read back."""

import json
import os
import struct
import subprocess
import sys

import pytest

from lightning_rl.errors import InputError
from lightning_rl.hooks import Method

SENT = [(0, {"eval/reward": 0.25}), (1, {"train/reward": 0.5, "train/entropy": None}), (1, {"eval/reward": 0.75})]


def test_tensorboard_shows_each_step_at_once_and_goes_on_after_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def scalars():
        events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
        return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}

    for entries in (SENT, [(2, {"train/reward": 1})]):
        sink = Method("sink", "tensorboard", {})(run_dir=tmp_path, run_settings={})
        next(sink)
        for entry in entries:
            sink.send(entry)
        assert scalars()["eval/reward"] == [(0, 0.25), (1, 0.75)]
        sink.close()
    assert scalars() == {"eval/reward": [(0, 0.25), (1, 0.75)], "train/reward": [(1, 0.5), (2, 1)]}


def wandb_records(file):
    """A LevelDB log: after the file's header, each record has a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place = file.read_bytes(), 7
    while place < len(data):
        _, length, kind = struct.unpack_from("<IHB", data, place)
        assert kind == 1, "the file is small enough for whole records"
        yield Record.FromString(data[place + 7 : place + 7 + length])
        place += 7 + length


def test_wandb_gets_the_figures_and_the_settings_but_not_the_agents_command(tmp_path):
    script = f"""
from pathlib import Path
from lightning_rl.hooks import Method
method = Method("sink", "wandb", {{"wandb": {{"mode": "offline", "project": "trial"}}}})
sink = method(run_dir=Path("."), run_settings={{"credit": "rloo", "command": ["agent", "--key=hunter2"]}})
next(sink)
for entry in {SENT!r}:
    sink.send(entry)
sink.close()
"""
    env = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-Pc", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr

    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(file))
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [{name: value for name, value in row.items() if name[0] != "_"} for row in rows] == [
        {"step": 0, "eval/reward": 0.25},
        {"step": 1, "train/reward": 0.5},
        {"step": 1, "eval/reward": 0.75},
    ]
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.project, run.run_id) == ("trial", (tmp_path / "wandb-id").read_text())
    assert {item.key: item.value_json for item in run.config.update}["credit"] == '"rloo"'
    assert b"hunter2" not in file.read_bytes()


@pytest.mark.parametrize(
    ("name", "module"), [("tensorboard", "tensorboard.compat.proto.event_pb2"), ("wandb", "wandb")]
)
def test_a_missing_library_names_its_extra(tmp_path, monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with pytest.raises(InputError, match=rf"the extra `{name}`"):
        next(Method("sink", name, {})(run_dir=tmp_path, run_settings={}))
