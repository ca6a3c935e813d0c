"""Every key that a release printed or answered is still there. Lines may be added to json_keys.txt, never removed."""

from pathlib import Path

from support.command import http

PINNED = Path(__file__).with_name("json_keys.txt")
KEYED_BY_DATA = ("skipped", "messages", "response", "attributes")


def paths(value, prefix):
    """Such as `status.steps.reward`. The items of a list share their list's path."""
    if isinstance(value, list):
        return {path for item in value for path in paths(item, prefix)}
    if not isinstance(value, dict) or prefix.endswith(KEYED_BY_DATA):
        return set()
    return {path for key, item in value.items() for path in {f"{prefix}.{key}", *paths(item, f"{prefix}.{key}")}}


def outputs(project, model):
    project.tasks(10)
    project.write("reward.py", "def reward(answer):\n    return len(answer) % 7 + 1\n")
    project.write("chats.jsonl", '{"prompt": "Hi", "completion": "Hello"}\n')
    episodes = ["--tasks", "tasks.jsonl", "--reward", "reward.py:reward", "--max-tokens", 8, "--json"]
    sizes, agent = ["--steps", 1, "--batch-size", 2, "--group-size", 4], project.agent()
    yield "plan", project.run("plan", "--model", model, "--seconds", 0, *episodes, *sizes, *agent).json
    yield "train", project.run("train", "--model", model, *episodes, *sizes, *agent).json
    yield "eval", project.run("eval", "--json").json
    for form in ("transitions", "sft", "dpo", "episodes"):
        yield f"export {form}", (rows := project.export(form))
    yield "replay", project.run("replay", "run", rows[0]["episode_id"], "--json").json
    for command in ("compare", "promote", "rollback", "versions", "status"):
        yield command, project.run(command, "run", "--json").json
    yield "delete", project.run("delete", "run", rows[0]["episode_id"], "--json").json
    yield "plugins", project.run("plugins", "--json").json["credit"]["discounted"]
    yield "doctor", project.run("doctor", "--model", model, "--json").json
    yield "sft", project.run("sft", "--model", model, "--data", "chats.jsonl", "--json").json
    with project.serve("--max-tokens", 2) as served:
        yield "chat", served.chat(episode="live").json
        yield "rewards", served.post("/v1/rewards", {"episode_id": "live", "value": 1}).json
        yield "end", served.post("/v1/episodes/live/end", {}).json
        yield "error", served.post("/v1/rewards", {"episode_id": "unknown", "value": 1}).json
        for route in ("health", "v1/models"):
            yield route, http(f"{served.url}/{route}").json


def test_every_released_json_key_is_still_given(project, tiny_model):
    found = {path for name, value in outputs(project, tiny_model()) for path in paths(value, name)}
    assert not set(PINNED.read_text().splitlines()) - found
