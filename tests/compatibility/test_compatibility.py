"""The two promises: programs written against a release keep working, and what a release stored opens whole.

Lines may be added to surface.txt, and folders beside format-1. Neither is ever changed or removed.
"""

import ast
import asyncio
import inspect
import json
import shutil
import sqlite3
from contextlib import closing
from importlib.metadata import distribution
from pathlib import Path

import psycopg
import pytest

import lightning_rl
from lightning_rl import config, errors, hooks, records, text
from lightning_rl.commands.arguments import build
from lightning_rl.config import Settings, setting_names
from lightning_rl.gateway.pool import GatewaySpec
from lightning_rl.gateway.server import Gateway
from lightning_rl.gateway.tracing.exporter import Exporter
from lightning_rl.hooks import Hooks
from lightning_rl.observe.dashboard import PAGES
from lightning_rl.store import Store
from lightning_rl.system.keys import PASSWORD_VARIABLE
from support.postgres import PASSWORD

HERE = Path(__file__).parent


def parameters(name, function):
    """A line for each, so that a new optional one breaks nothing, and a new required one is noticed."""
    listed = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    required = [each.name for each in listed if each.default is each.empty and each.kind != each.VAR_KEYWORD]
    yield f"{name} needs ({', '.join(required)})"
    for place, each in enumerate(listed):
        yield f"{name} takes {each.name}" + f" at {place}" * (each.kind == each.POSITIONAL_OR_KEYWORD)


def python_surface():
    with lightning_rl.episode("pinned") as handle:
        yield from parameters("python episode().reward", handle.reward)
    for name in lightning_rl.__all__:
        value = getattr(lightning_rl, name)
        yield f"python {name}"
        if inspect.isfunction(value):
            yield from parameters(f"python {name}", value)
        elif getattr(value, "__module__", "") == "lightning_rl.records":
            members = {*vars(value), *value.__annotations__}
            yield from (f"python {name}.{member}" for member in members if not member.startswith("_"))
    for name, hook in inspect.getmembers(Hooks, inspect.isfunction):
        yield from (f"hook {name} offers {each}" for each in list(inspect.signature(hook).parameters)[1:])


def plugin_surface():
    """What a plugin can import: the names that these modules define, with their members and arguments."""
    for module in (records, hooks, errors, text):
        for node in ast.parse(inspect.getsource(module)).body:
            targets = [each for each in getattr(node, "targets", []) if isinstance(each, ast.Name)]
            named = [node.name] if hasattr(node, "name") else [each.id for each in targets]
            for name in (name for name in named if not name.startswith("_")):
                value, label = getattr(module, name), f"import {module.__name__.rpartition('.')[2]}.{name}"
                yield label
                if inspect.isfunction(value):
                    yield from parameters(label, value)
                elif isinstance(node, ast.ClassDef):
                    members = {*vars(value), *vars(value).get("__annotations__", ())}
                    yield from (f"{label}.{member}" for member in members if not member.startswith("_"))
    yield f"import config.{config.Section.__name__}"


def command_surface():
    for name, parser in build()[1].items():
        for action in parser._actions:
            yield from (f"command {name} {flag}" for flag in action.option_strings)
            yield from (f"command {name} {action.dest}={choice}" for choice in action.choices or [])
    yield from (f"setting {name}" for name in setting_names(Settings))
    yield from (f"plugin {entry.group} {entry.name}" for entry in distribution("lightning-rl").entry_points)


async def routes(folder):
    Store(folder, create=True).close()
    keys = {"key": "k", "private": False, "engine_key": None}
    spec = GatewaySpec(settings=Settings(), run_dir=folder, runs_agents=False, pages=PAGES, **keys)
    gateway = Gateway(spec, Exporter())
    await gateway._relay.engines._session.close()
    found = gateway.application().router.routes()
    public = (
        each
        for each in found
        if not each.resource.canonical.startswith(("/control/", "/api/", "/static/", "/v1/leases"))
    )
    return [f"route {each.method} {each.resource.canonical}" for each in public]


def surface(folder):
    return {*python_surface(), *plugin_surface(), *command_surface(), *asyncio.run(routes(folder))}


def test_the_public_surface_is_what_is_pinned(tmp_path):
    pinned, current = set((HERE / "surface.txt").read_text().splitlines()), surface(tmp_path)
    assert not pinned - current, "users' programs rely on these"
    assert not current - pinned, "add these to surface.txt, if they are meant to be public for ever"


def holds(now, then):
    """Whether a result has everything that it used to have. It may have gained keys."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def move_into_sqlite(project):
    with closing(sqlite3.connect(project.run_dir / "store.sqlite")) as db, db:
        db.execute("UPDATE state SET value = CAST(replace(value, '/project', ?) AS BLOB)", [str(project.folder)])


def move_into_postgres(project, database):
    url, pointer = database.load(project.folder / "store.sql"), project.run_dir / "store.json"
    pointer.write_text(pointer.read_text().replace(":5432/", f":{database.port}/"))
    project.env[PASSWORD_VARIABLE] = PASSWORD
    schema = json.loads(pointer.read_text())["url"].partition("schema=")[2]
    with psycopg.connect(url, password=PASSWORD) as db:
        moved = "convert_to(replace(convert_from(value, 'UTF8'), '/project', %s), 'UTF8')"
        db.execute(f"UPDATE {schema}.state SET value = {moved}", [str(project.folder)])


@pytest.mark.parametrize("stored", sorted(HERE.glob("format-*")), ids=lambda path: path.name)
def test_a_stored_run_opens_exports_and_resumes(project, stored, request):
    """Every one was trained in /project, on the model, the agent and the tasks of the first."""
    shutil.copytree(HERE / "format-1", project.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("run"))
    shutil.copytree(stored, project.folder, dirs_exist_ok=True)
    if (stored / "store.sql").exists():
        move_into_postgres(project, request.getfixturevalue("database"))
    else:
        move_into_sqlite(project)
    expected = json.loads((stored / "expected.json").read_text())
    assert holds(project.status(), expected["status"])
    assert holds(project.export(), expected["transitions"])
    assert holds(project.export("episodes"), expected["episodes"])
    project.run("export", "run", "--format", "adapter", "--out", "adapter")

    status = project.run("train", "--steps", 3, "--json").json
    assert holds(status["steps"][:2], expected["status"]["steps"])
    assert (status["policy_version"], status["steps"][2]["logprob_gap"] < 1e-3) == (3, True)
