"""Plays the help desk's customers against `lightning-rl serve --learn`: each message once, and its feedback late.

Feedback is 1 if the message reached the right team, and names only the id of the reply. With --correct there are
no scores: a message that went astray gets the right team as a correction, and the others get nothing.
"""

import argparse
import itertools
import json
import os
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from messages import TROUBLES, split

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--url", default="http://127.0.0.1:8765/v1")
parser.add_argument("--messages", type=int, default=2400, help="how many to send")
parser.add_argument("--skip", type=int, default=0, help="how many an earlier run has sent")
parser.add_argument("--rate", type=float, default=2.5, help="messages a second")
parser.add_argument("--delay", type=float, default=20.0, help="seconds until the feedback")
parser.add_argument("--invert", action="store_true", help="reward the wrong answers, or correct every one wrongly")
parser.add_argument("--correct", action="store_true", help="send corrections in place of scores")
arguments = parser.parse_args()
key = os.environ.get("LIGHTNING_RL_API_KEY", "none")
os.environ.update(OPENAI_BASE_URL=arguments.url, OPENAI_API_KEY=key)

from desk import handle  # noqa: E402  (its client reads the environment as it is built)

TEAMS = list(TROUBLES)
results, failures, answered = [], [], itertools.count(1)


def feedback(response_id: str, team: str, right: str) -> None:
    said = {"value": int((team == right) != arguments.invert)}
    if arguments.correct:
        wrong = TEAMS[TEAMS.index(right) - 1]
        if team == right and not arguments.invert:
            return
        said = {"value": 0, "correction": wrong if arguments.invert else right}
    body = json.dumps({"response_id": response_id, **said}).encode()
    try:
        urllib.request.urlopen(urllib.request.Request(f"{arguments.url}/rewards", body, {"x-api-key": key})).close()
    except OSError as error:
        failures.append(error)


def customer(task: dict) -> None:
    try:
        team, response_id = handle(task["message"])
    except Exception as error:
        return failures.append(error)
    results.append(team == task["answer"])
    threading.Timer(arguments.delay, feedback, (response_id, team, task["answer"])).start()
    if (count := next(answered)) % 100 == 0:
        print(f"{count} messages; {sum(results[-100:])} of the last 100 reached the right team", flush=True)


with ThreadPoolExecutor(64) as pool:
    for task in split()[2][arguments.skip :][: arguments.messages]:
        pool.submit(customer, task)
        time.sleep(1 / arguments.rate)
time.sleep(arguments.delay + 1)
print(f"{len(results)} messages answered, {len(failures)} requests failed", *failures[:3], sep="\n")
raise SystemExit(bool(failures))
