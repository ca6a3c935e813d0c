"""examples/vision makes its tasks, holds screenshots out, and rewards only a reply that names the one field."""

import runpy
import shutil
from pathlib import Path

from lightning_rl.commands import settings_files
from lightning_rl.commands.settings import resolve
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.episodes.task_sets import load_tasks

EXAMPLE = Path(__file__).parents[1] / "examples/vision"


def test_no_held_out_screenshot_is_trained_on(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "vision")
    runpy.run_path(str(folder / "make_tasks.py"), run_name="__main__")
    settings = resolve("train", settings_files.read_file(folder / "lightning-rl.toml"), {})
    train, held_out = (
        {
            (folder / task.fields["screenshot"]).read_bytes()
            for task in load_tasks(path, Command(settings), Scorer(settings))
        }
        for path in (settings.tasks, settings.eval_tasks)
    )
    assert (len(train), len(held_out), len(train & held_out)) == (160, 50, 0)


def test_naming_every_field_earns_nothing():
    reward = runpy.run_path(str(EXAMPLE / "reward.py"))["names_the_field"]
    task = {"answer": "City", "labels": ["City", "Phone"]}
    assert [reward(task, reply) for reply in ("It is city.", "City or Phone", "Phone", "Velocity")] == [1, 0, 0, 0]
