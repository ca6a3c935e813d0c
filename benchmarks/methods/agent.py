"""Walks a corridor of six stops, with a model call at each. It prints the share of the locks that it opened.

Three stops are locks, where the key that the model names decides the outcome. At the others its note changes nothing.
"""

import json
import os
import re
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

KEYS = {"red": 3, "blue": 1, "green": 4, "black": 2, "pink": 1, "brown": 3, "gold": 2, "silver": 4}
"""Only the rewards reveal these."""
EXAMPLES = {
    "Opened 0, left 3. A grey lock.": "grey 3",
    "Opened 0, left 2. The attic.": "Dust and old boxes.",
    "Opened 0, left 2. A white lock.": "white 1",
    "Opened 1, left 1. A purple lock.": "purple 4",
    "Opened 2, left 1. An orange lock.": "orange 2",
}
RULES = "At a lock, reply with its colour and a key from 1 to 4. In a room, write a short note."


def messages(opened, left, stop):
    shown = [{"role": "system", "content": RULES}]
    for seen, said in EXAMPLES.items():
        shown += [{"role": "user", "content": seen}, {"role": "assistant", "content": said}]
    here = f"A {stop} lock" if stop in KEYS else f"The {stop}"
    return [*shown, {"role": "user", "content": f"Opened {opened}, left {left}. {here}."}]


def main(route):
    url = urlsplit(os.environ["OPENAI_BASE_URL"])
    server, headers = HTTPConnection(url.netloc), {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    opened, left = 0, 3
    for stop in route.split():
        body = json.dumps({"messages": messages(opened, left, stop), "max_tokens": 8}).encode()
        server.request("POST", f"{url.path}/chat/completions", body, headers)
        reply = json.load(server.getresponse())["choices"][0]["message"]["content"]
        if stop in KEYS:
            opened, left = opened + (re.findall(r"\d", reply)[:1] == [str(KEYS[stop])]), left - 1
            print(opened / 3, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
