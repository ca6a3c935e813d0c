"""Lets the template of a model that takes images show them in any message, through the other preludes.

Those rewrite text. So a first prelude puts the model's mark in place of each image, and a last one makes parts of the
user's messages again, which the model's own template then writes as it was trained. Elsewhere, as in a tool's result,
the mark stays in the text.
"""

import json
import re

from lightning_rl.engines.adaptation import _compiled, adapted, prelude
from lightning_rl.records import Json

_SIGN = "set image_mark ="
_SPECIAL_TOKEN = re.compile(r"<[^<>\s]+>|\[\w+\]")
_BEFORE, _AFTER = ({"type": "text", "text": word} for word in ("zq0qz", "zq1qz"))


def shows_images(template: str) -> bool:
    """Whether a run's template wants messages as lists of parts."""
    return _SIGN in template


def adapted_for_images(template: str) -> str:
    if shows_images(template) or not (mark := _image_mark(template)):
        return adapted(template)
    needs_parts = "zq0qz" not in _rendered(template, "zq0qz")

    tokens = dict.fromkeys(_SPECIAL_TOKEN.findall(mark) or [mark])  # text that spells one gets a zero-width space
    escapes = (f"replace({json.dumps(token)}, {json.dumps(token[0] + chr(0x200B) + token[1:])})" for token in tokens)
    values = {
        "ONLY_PARTS": json.dumps(needs_parts),
        "IMAGE_MARK": json.dumps(mark),
        "WITHOUT_MARKS": " | ".join(escapes),
    }

    def filled(name: str) -> str:
        return re.sub("|".join(values), lambda found: values[found[0]], prelude(name))

    return filled("images_as_text") + adapted(filled("images_as_parts") + template)


def _image_mark(template: str) -> str:
    """What the template writes for an image, without the space around it. Empty if it shows none."""
    without, with_image = (_rendered(template, [_BEFORE, *image, _AFTER]) for image in ([], [{"type": "image"}]))
    if between := re.search(r"zq0qz\s*(\S.*?)\s*zq1qz", with_image, re.S):
        return "" if "'type'" in between[1] or between[0] in without else between[1]
    # Some put a message's images before all its text.
    added = set(_SPECIAL_TOKEN.findall(with_image)) - set(_SPECIAL_TOKEN.findall(without))
    return added.pop() if len(added) == 1 else ""


def _rendered(template: str, content: str | list[Json]) -> str:
    try:
        return _compiled(template).render(messages=[{"role": "user", "content": content}], add_generation_prompt=True)
    except Exception:  # a template is a program, and may raise anything
        return ""
