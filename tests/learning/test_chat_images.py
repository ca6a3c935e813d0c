"""The layouts in which files to imitate hold images."""

import base64
import json
from random import Random

import pyarrow
import pyarrow.parquet
import pytest

from lightning_rl import InputError
from lightning_rl.images import Image
from lightning_rl.learning.demonstrations import read
from support.vision import picture, saying

A = picture(1)
BYTES = base64.b64decode(A.partition(",")[2])
REPLY = {"role": "assistant", "content": "A cat"}
MARKED = [{"role": "user", "content": "<image>What?"}, REPLY]
EXPECTED = [{"role": "user", "content": [{"type": "image", "image": A}, {"type": "text", "text": "What?"}]}]


def examples(folder, row):
    (folder / "cat.png").write_bytes(BYTES)
    (folder / "chats.jsonl").write_text(json.dumps(row))
    return read(folder / "chats.jsonl", None)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [saying(A, "What?"), REPLY]},
        {"prompt": EXPECTED, "completion": [REPLY]},  # as `export --format sft` writes it
        {
            "messages": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}, REPLY],
            "images": [A],
        },
        {"messages": MARKED, "images": ["cat.png"]},
        {
            "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "A cat"}],
            "image": "cat.png",
        },
    ],
)
def test_every_layout_gives_the_same_prompt(tmp_path, row):
    assert examples(tmp_path, row)[0]["prompt"] == EXPECTED


def test_parquet_holds_them_as_bytes(tmp_path):
    table = pyarrow.Table.from_pylist([{"messages": MARKED, "images": [{"bytes": BYTES, "path": "gone.png"}]}])
    pyarrow.parquet.write_table(table, tmp_path / "chats.parquet")
    assert read(tmp_path / "chats.parquet", None)[0]["prompt"] == EXPECTED


@pytest.mark.parametrize(
    ("images", "reason"),
    [
        (["http://127.0.0.1/cat.png"], "never fetched"),
        (["dog.png"], "Cannot read the image dog.png"),
        ([A, A], "has more than"),
    ],
)
def test_an_image_that_cannot_be_placed_or_read_is_refused(tmp_path, images, reason):
    with pytest.raises(InputError, match=reason):
        examples(tmp_path, {"messages": MARKED, "images": images})


def test_a_transparent_image_is_put_on_white():
    clear = Image.of(picture(1, (4, 4), "RGBA"))
    *colour, alpha = Random(1).randbytes(64)[:4]
    assert clear.pixels().getpixel((0, 0)) == pytest.approx(
        [255 + (each - 255) * alpha / 255 for each in colour], abs=1
    )
