"""Task folders, and what tests of sandboxes and coding agents share."""

import json
import os
import shutil
import sys
from pathlib import Path

from lightning_rl.episodes.sandboxes.choice import why_unusable
from support import require
from support.scripted import Say

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "coding"
CHECK = "(cmp -s answer.txt /tests/expected.txt && echo 1 || echo 0) > /logs/verifier/reward.txt"
COMMANDS = {
    "codex": ["codex", "exec", "--skip-git-repo-check", "-s", "workspace-write", "{instruction}"],
    "claude": ["claude", "--allowedTools", "Bash,Edit,Write", "-p", "{instruction}"],
    "opencode": ["opencode", "run", "{instruction}"],
    "mini": ["mini", "-m", "openai/policy", "-y", "--exit-immediately", "-t", "{instruction}"],
}


def require_bubblewrap():
    require(not why_unusable("bubblewrap"), "bubblewrap, and user namespaces")


def install_coding_agents(project):
    folders = [ROOT / ".venv-coding/node_modules/.bin", ROOT / ".venv-mini/bin"]
    path = project.env["PATH"] = os.pathsep.join([*map(str, folders), project.env["PATH"]])
    require(all(shutil.which(name, path=path) for name in COMMANDS), "the coding agents of scripts/install-agents.sh")


def harbor_task(project, name="one", config="", check=CHECK, folder="tasks", **files):
    """Its agent is to write 42 into answer.txt."""
    written = {
        "task.toml": config,
        "instruction.md": f"Task {name}: write the answer into answer.txt.\n",
        "environment/notes.txt": name,
        "solution/solve.sh": "#!/bin/bash\necho 42 > answer.txt\n",
        "tests/test.sh": f"#!/bin/sh\n{check}\n",
        "tests/expected.txt": "42\n",
    }
    for file, text in (written | files).items():
        project.write(f"{folder}/{name}/{file}", text)


def evaluate_folder(project, engine, *arguments, **options):
    return project.run("eval", "--engine", engine.url, "--tasks", "tasks", "--json", *arguments, **options)


def example_tasks(folder, split, count):
    sys.path.insert(0, str(EXAMPLE))
    try:
        import make_tasks

        make_tasks.write_split(folder, split, count)
    finally:
        sys.path.remove(str(EXAMPLE))


def shell_user(script):
    """A model that looks round with whichever shell tool it is offered, runs the script, and finishes."""

    def reply(body):
        tools = [tool["function"]["name"] for tool in body.get("tools", [])]
        commands = ["ls", script] + ["echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"] * (tools == ["bash"])
        done = sum(message["role"] == "tool" for message in body["messages"])
        if not tools or done >= len(commands):
            return "Done."
        name = next(name for name in tools if name.lower().endswith(("bash", "exec_command", "exec")))
        command = commands[done]
        if name.endswith("exec"):
            arguments = {"input": f"text(await tools.exec_command({json.dumps({'cmd': command})}))"}
        else:
            arguments = {"cmd": command} if name == "exec_command" else {"command": command, "description": "Work"}
        return Say(None, [(name, json.dumps(arguments))])

    return reply
