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
from contextlib import contextmanager
from pathlib import Path

import pytest

from lightning_rl.commands.arguments import parse
from lightning_rl.commands.handlers import settings_from
from lightning_rl.commands.settings import resolve
from lightning_rl.config import Settings, setting_names
from lightning_rl.hooks import Hooks
from lightning_rl.records import Skip
from scripts.reference import brought_up_to_date
from support import require
from support.command import eventually, free_port, http

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLE_PAGES = sorted(ROOT.glob("examples/*/README.md"))
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


def snippet(page, holding):
    (found,) = [block for block in blocks(page, "python") if holding in block]
    return found


def commands(page, start=""):
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    return [line for line in lines if line.startswith(start)]


def links(page):
    return re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text())


class Reader:
    """Types the manual's commands into a shell, in the project's folder."""

    def __init__(self, project, model):
        self.folder, self.port = project.folder, free_port()
        self._replacements = [(MODEL, str(model)), ("8765", str(self.port)), ("runs/serve", "runs/train")]
        self.env = project.env | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])}

    def line(self, page, start, *replacements):
        """The page's first command that starts so."""
        (line, *_) = commands(page, start)
        for old, new in (*self._replacements, *replacements):
            line = line.replace(old, new)
        return line

    def shell(self, line):
        done = subprocess.run(["sh", "-c", line], cwd=self.folder, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    def run(self, page, start, *replacements):
        return self.shell(self.line(page, start, *replacements))

    @contextmanager
    def serving(self, page):
        argv = ["sh", "-c", "exec " + self.line(page, "lightning-rl serve")]
        with subprocess.Popen(argv, cwd=self.folder, env=self.env, stderr=subprocess.PIPE) as server:
            try:
                eventually(lambda: b"dashboard" in server.stderr.readline() or server.poll())
                yield
            finally:
                server.terminate()


@pytest.mark.parametrize("page", [*PAGES.values(), *EXAMPLE_PAGES], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor


def test_the_readme_links_to_every_page():
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= {file for file, _ in links(PAGES["README"])}


def test_the_reference_is_what_the_code_gives():
    page = PAGES["reference"].read_text()
    assert brought_up_to_date(page) == page, "Run `make reference`."
    listed = re.findall(r"^\| `([\w.]+)`", page.partition("<!-- generated: settings -->")[2], re.M)
    assert sorted(listed) == sorted(setting_names(Settings))


def test_the_settings_that_the_text_names_exist():
    settings = set(setting_names(Settings))
    tables = "|".join({name.partition(".")[0] for name in settings if "." in name})
    named = {name for page in PAGES.values() for name in re.findall(rf"`((?:{tables})\.\w+)[` ]", page.read_text())}
    assert named - settings == set()


def test_every_reason_to_skip_a_call_and_every_hook_is_explained():
    assert [reason for reason in Skip if f"`{reason}`" not in PAGES["runs"].read_text()] == []
    hooks = [name for name in vars(Hooks) if not name.startswith("_")]
    assert re.findall(r"^\| `(\w+)` \|", PAGES["plugins"].read_text(), re.M) == hooks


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


def test_the_tutorial_leads_from_init_to_a_served_and_an_exported_model(project, tiny_model):
    reader = Reader(project, tiny_model())
    reader.run("tutorial", "lightning-rl init")
    reader.folder /= "travel"
    (shown,), settings = blocks("tutorial", "toml"), reader.folder / "lightning-rl.toml"
    assert tomllib.loads(shown) == tomllib.loads(settings.read_text())
    small = f"steps = 1\nbatch_size = 2\ngroup_size = 2\nevaluation.max_holdout = 2\nport = {reader.port}\n"
    settings.write_text(shown.replace(MODEL, str(tiny_model())) + small)
    project.write("travel/reward.py", snippet("tutorial", "same_words"))

    plan = reader.line("tutorial", "lightning-rl plan") + " --seconds 1 --reward reward.py:same_words"
    assert "Add --reference answer" in reader.shell(plan)
    assert "Held-out reward" in reader.shell(reader.line("tutorial", "lightning-rl train") + " --reference answer")
    assert "difference" in reader.run("tutorial", "lightning-rl compare")
    with reader.serving("tutorial"):
        reader.shell(reader.line("tutorial", "export") + " && " + reader.line("tutorial", "python agent.py"))
    assert "vllm serve" in reader.run("tutorial", "lightning-rl export")


def test_the_way_from_the_readme_to_a_served_model_with_the_manuals_own_plugins(project, tiny_model):
    require(shutil.which("curl"), "curl")
    reader = Reader(project, tiny_model())
    run, port = reader.run, reader.port
    project.tasks(5)
    project.agent("ask('Hi'); [ask('Again') for _ in range(ticket() % 3)]; print('Bluebird')")
    (project.folder / "agent.py").rename(project.folder / "my_agent.py")
    for name, (page, holding) in {
        "centred": ("plugins", "centred"),
        "brief": ("plugins", "fewer_calls"),
        "redact": ("plugins", "Bluebird"),
        "sink": ("plugins", "print_reward"),
        "reward": ("training", "def score"),
    }.items():
        project.write(f"{name}.py", snippet(page, holding))
    own = 'credit = "centred.py"\nshaping = "brief.py"\nredaction = "redact.py"\nsinks = "sink.py"\n'
    project.write("lightning-rl.toml", f"{own}steps = 1\nbatch_size = 2\nmax_tokens = 3\nport = {port}")

    assert "train 1 -0.0" in run("README", "lightning-rl train", ("exact", "reward.py:score"))
    assert "Step 1, policy version 1" in run("training", "lightning-rl status")
    assert "vllm serve" in run("export", "lightning-rl export")
    episode = json.loads(project.run("export", "runs/train", "--format", "episodes").stdout.splitlines()[0])
    assert episode["answer"] == "[project]"
    assert "calls" in [reward["name"] for reward in episode["rewards"]]

    with reader.serving("training"):
        body = {"messages": [{"role": "user", "content": "Hi"}]}
        assert http(f"http://127.0.0.1:{port}/e/order-17/v1/chat/completions", body).status == 200
        assert '"value":1' in run("gateway", "curl")
        assert "served" in run("live", "lightning-rl versions")
        assert "Version 0 is in service" in run("live", "lightning-rl rollback")
        assert "Version 1 is in service" in run("live", "lightning-rl promote", (" 12", " 1"))
        assert '"deleted":true' in run("live", "curl -X DELETE")


def test_the_python_example_trains(project, tiny_model):
    source = snippet("training", "lightning_rl.train(").replace(MODEL, str(tiny_model()))
    project.write("example.py", source.replace("steps=10", "steps=1, batch_size=1, group_size=2, max_tokens=3"))
    env = project.env | {"OPENAI_API_KEY": "unused", "OPENAI_BASE_URL": f"http://127.0.0.1:{free_port()}/v1"}
    assert subprocess.check_output([sys.executable, "example.py"], cwd=project.folder, env=env) == b"0.0\n"
