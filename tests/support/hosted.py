"""A provider on loopback whose model can only copy: what tests of learning in the prompt share."""

import json

from support.scripted import ScriptedEngine

SYSTEM = {"role": "system", "content": "You are a clerk. Name the colour."}
COLOURS = {"apple": "red", "banana": "yellow", "lime": "green", "plum": "purple"}
AGENT = f"""
import json, os, sys, urllib.request

body = {{"model": "gpt-4o-mini", "messages": [{SYSTEM!r}, {{"role": "user", "content": sys.argv[1]}}]}}
headers = {{"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
request = urllib.request.Request(url, json.dumps(body).encode(), headers)
print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"])
"""


def copy_nearest(body):
    """The reply of the example that comes last, which is the nearest."""
    return next((each["content"] for each in reversed(body["messages"]) if each["role"] == "assistant"), "no idea")


def fruit_tasks(*kinds):
    return [{"question": f"{kind} {fruit}", "answer": colour} for kind in kinds for fruit, colour in COLOURS.items()]


def fruit_project(project, training=("ripe", "small"), held_out=("fresh",)):
    """Writes the tasks and the agent, and returns the end of a command line that evaluates on the held-out ones."""
    project.tasks(fruit_tasks(*training))
    project.tasks(fruit_tasks(*held_out), "held_out.jsonl")
    project.write("agent.py", AGENT)
    return ["--eval-tasks", "held_out.jsonl", "--reward", "exact", "--", "python", "agent.py", "{question}"]


def text_of(request):
    return json.dumps(request["messages"])


class HostedModel(ScriptedEngine):
    """It answers as OpenAI's models too, to a process that has its `env`."""

    def __init__(self, script=copy_nearest):
        super().__init__(script)
        self.adapters = dict.fromkeys(["gpt-4o", "gpt-4o-mini"])
        self.env = {"OPENAI_BASE_URL": f"{self.url}/v1", "OPENAI_API_KEY": "sk-the-providers-secret"}
