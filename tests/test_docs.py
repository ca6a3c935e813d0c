"""The manual's links, settings, commands and snippets, against the product. A tiny model stands in for the real one."""

import ast
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from lightning_rl.commands.arguments import parse
from lightning_rl.commands.handlers import settings_from
from lightning_rl.commands.settings import resolve
from lightning_rl.config import Settings, setting_names
from support import require
from support.command import eventually, free_port, http

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
every_page = pytest.mark.parametrize("page", PAGES)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


def snippet(page, holding):
    (found,) = [block for block in blocks(page, "python") if holding in block]
    return found


def commands(page, start=""):
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    return [line for line in lines if line.startswith(start)]


@every_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", PAGES[page].read_text()):
        file = PAGES[page].parent / target if target else PAGES[page]
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor


def test_the_reference_lists_every_setting():
    table = PAGES["reference"].read_text().partition("## Settings")[2]
    assert sorted(re.findall(r"^\| `([\w.]+)`", table, re.M)) == sorted(setting_names(Settings))


def test_every_command_and_settings_file_is_accepted_and_every_snippet_is_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "lightning-rl.toml").touch()
    lines = [shlex.split(line, comments=True) for page in PAGES for line in commands(page)]
    parsed = [parse(words[words.index("lightning-rl") + 1 :]) for words in lines if "lightning-rl" in words]
    assert len([settings_from(arguments) for arguments in parsed if "config" in arguments]) > 15
    files = [tomllib.loads(block) for page in PAGES for block in blocks(page, "toml") if "[project" not in block]
    assert len([resolve("train", values, {}) for values in files]) > 3
    assert all(ast.parse(block).body for page in PAGES for block in blocks(page, "python"))


def test_the_way_from_the_readme_to_a_served_model_with_the_manuals_own_plugins(project, tiny_model):
    require(shutil.which("curl"), "curl")
    port = free_port()
    env = project.env | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])}

    def script(page, start):
        (line, *_) = commands(page, start)
        return ["sh", "-c", "exec " + line.replace(MODEL, str(tiny_model())).replace("runs/serve", "runs/train")]

    def run(page, start, *replacements):
        *shell, line = script(page, start)
        for old, new in (("8765", str(port)), *replacements):
            line = line.replace(old, new)
        done = subprocess.run([*shell, line], cwd=project.folder, env=env, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    project.tasks(5)
    project.agent("ask('Hi'); [ask('Again') for _ in range(os.getpid() % 3)]; print('Bluebird')")
    (project.folder / "agent.py").rename(project.folder / "my_agent.py")
    for name, (page, holding) in {
        "centred": ("methods", "centred"),
        "redact": ("operations", "Bluebird"),
        "sink": ("dashboard", "print_reward"),
        "reward": ("training", "def score"),
    }.items():
        project.write(f"{name}.py", snippet(page, holding))
    own = 'credit = "centred.py"\nredaction = "redact.py"\nsinks = "sink.py"\n'
    project.write("lightning-rl.toml", f"{own}steps = 1\nbatch_size = 2\nmax_tokens = 3\nport = {port}")

    assert "train 1 -0.0" in run("README", "lightning-rl train", ("exact", "reward.py:score"))
    assert "Step 1, policy version 1" in run("training", "lightning-rl status")
    assert "vllm serve" in run("training", "lightning-rl export runs/train")
    episode = json.loads(project.run("export", "runs/train", "--format", "episodes").stdout.splitlines()[0])
    assert episode["answer"] == "[project]"

    with subprocess.Popen(
        script("README", "lightning-rl serve"), cwd=project.folder, env=env, stderr=subprocess.PIPE
    ) as server:
        try:
            eventually(lambda: b"dashboard" in server.stderr.readline() or server.poll())
            body = {"messages": [{"role": "user", "content": "Hi"}]}
            assert http(f"http://127.0.0.1:{port}/e/order-17/v1/chat/completions", body).status == 200
            assert '"value":1' in run("gateway", "curl")
            assert "served" in run("live", "lightning-rl versions")
            assert "Version 0 is in service" in run("live", "lightning-rl rollback")
            assert "Version 1 is in service" in run("live", "lightning-rl promote", (" 12", " 1"))
            assert '"deleted":true' in run("operations", "curl -X DELETE")
        finally:
            server.terminate()


def test_the_python_example_trains(project, tiny_model):
    source = snippet("python", "lightning_rl.train(").replace(MODEL, str(tiny_model()))
    project.write("example.py", source.replace("steps=10", "steps=1, batch_size=1, group_size=2, max_tokens=3"))
    env = project.env | {"OPENAI_API_KEY": "unused", "OPENAI_BASE_URL": f"http://127.0.0.1:{free_port()}/v1"}
    assert subprocess.check_output([sys.executable, "example.py"], cwd=project.folder, env=env) == b"0.0\n"
