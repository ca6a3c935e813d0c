"""`plugins`: lists the installed methods, and their settings."""

import json
from argparse import Namespace

from pydantic_core import to_jsonable_python

from lightning_rl.config import Section
from lightning_rl.errors import InputError
from lightning_rl.hooks import installed, plugin_module
from lightning_rl.records import Json

_SETTING_OF_HOOK = {
    "guide": "guidance",
    "prompt": "prompt.methods",
    "shape": "shaping",
    "select": "selection",
    "redact": "redaction",
    "sink": "sinks",
}


def plugins(arguments: Namespace) -> int:
    listed = {hook: {name: _described(hook, name) for name in names} for hook, names in installed().items()}
    if arguments.json:
        print(json.dumps(listed))
        return 0
    for hook, by_name in listed.items():
        print(f"{hook}, chosen by the setting {_SETTING_OF_HOOK.get(hook, hook)}")
        for name, plugin in by_name.items():
            print(f"  {name:17} {plugin['summary']}")
            for key, each in plugin["settings"].items():
                value = json.dumps(each["default"]) if "default" in each else "(required)"
                print(f"  {'':17}   {key} = {value}  # {each['description']}")
        print()
    print("A plugin's own settings go in [methods.NAME], or --set methods.NAME.KEY=VALUE.")
    return 0


def _described(hook: str, name: str) -> Json:
    """Of a plugin that cannot be loaded, the summary says why."""
    try:
        module = plugin_module(hook, name)
        summary, fields = (module.__doc__ or "").strip(), getattr(module, "Settings", Section).model_fields
    except InputError as error:
        summary, fields = str(error), {}
    settings: dict[str, Json] = {}
    for key, field in fields.items():
        settings[key] = {"description": field.description or ""}
        if not field.is_required():
            settings[key]["default"] = to_jsonable_python(field.get_default(call_default_factory=True))
    return {"summary": summary.partition("\n")[0], "settings": settings}
