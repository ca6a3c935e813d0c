"""A row names its own environment, in the field `environment` or in columns such as `environment.setup`."""

from difflib import get_close_matches
from pathlib import Path

from lightning_rl import hookimpl
from lightning_rl.errors import suggest
from lightning_rl.records import Json, TaskEnvironment

NAMES = ("workspace", "setup", "verifier", "tests", "image", "network")


@hookimpl(specname="environment")
def fields(task: Json, folder: Path) -> TaskEnvironment | None:
    if not any(name.startswith("environment") for name in task):
        return None
    table, columns = task.get("environment"), (name.partition(".") for name in task)
    parts = {part for outer, _, part in columns if outer == "environment" and part}
    unknown = sorted({*parts, *(table if isinstance(table, dict) else ())} - set(NAMES))
    given = {name: value for name in NAMES if (value := task.get(f"environment.{name}")) not in (None, "")}
    if not all(get_close_matches(name, NAMES, cutoff=0.8) for name in unknown) and "verifier" not in given:
        return None  # the field is the task's own data
    if unknown:
        raise ValueError(f"it has no such part as {unknown[0]!r}. {suggest(unknown[0], NAMES).rstrip('.')}")
    if not given.keys() - {"network"}:
        return None
    network = str(given.pop("network", "false")).strip().lower() in ("true", "yes", "1")
    if wrong := [name for name, value in given.items() if not isinstance(value, str)]:
        raise ValueError(f"its {wrong[0]} must be text")
    for name in given.keys() & {"workspace", "tests"}:
        given[name] = str(path := (folder / given[name].strip().replace("\\", "/")).resolve())
        if not path.is_dir():
            raise ValueError(f"there is no folder at {path}, for its {name}")
    return TaskEnvironment(**given, network=network)
