"""Answers a question about a screenshot, with nothing but the OpenAI SDK."""

import base64
import sys
from pathlib import Path

from openai import OpenAI

screenshot, question = sys.argv[1:]
url = "data:image/png;base64," + base64.b64encode(Path(screenshot).read_bytes()).decode()
content = [
    {"type": "image_url", "image_url": {"url": url}},
    {"type": "text", "text": f"{question} Answer with the field's label only."},
]
reply = OpenAI().chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": content}])
print(reply.choices[0].message.content)
