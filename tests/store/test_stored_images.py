"""Each image is stored once, comes back as it was sent, and goes with the last episode that shows it."""

import orjson

from lightning_rl import Call, Episode
from lightning_rl.images import data_url
from lightning_rl.records import Phase
from lightning_rl.store import images, prefixes, queries
from support.vision import picture, saying

A, B = picture(1), picture(2)


def add(store, episode, *conversations):
    store.add_episode(Episode(id=episode, task_id="t", phase=Phase.TRAIN))
    for messages in conversations:
        store.add_calls([Call(episode_id=episode, response_id="r", messages=messages, prompt_ids=[1, 9, 9, 2])])


def read(store, episode):
    return [call.messages for call in store.with_details(store.episode(episode), {}).calls]


def stored(store):
    return store.query("SELECT count(*) FROM images")[0][0]


def test_an_image_is_kept_once_and_freed_with_its_last_use(empty_store):
    store, opening = empty_store, saying("Look", A)
    first = [[opening], [opening, saying(A, B, role="tool", tool_call_id="c")]]
    second = [[saying("Look", B)], [saying("Elsewhere", B.replace("image/png", "image/x-png"))]]
    add(store, "first", *first)
    add(store, "second", *second)
    assert (read(store, "first"), read(store, "second"), stored(store)) == (first, second, 2)
    assert max(len(data) for (data,) in store.query("SELECT data FROM nodes")) < len(A)
    shown = [images.references_in(call.messages[0]) for call, _ in queries.conversation(store, "first", 0, 9, False)]
    assert [[data_url(images.read(store.db, each)) for each in new] for new in shown] == [[A], [A, B]]

    store.delete_episodes(["first"])
    assert (read(store, "second"), stored(store)) == (second, 1)
    store.delete_episodes(["second"])
    assert stored(store) == 0 and not store.query("SELECT * FROM image_uses")


def test_what_only_looks_like_an_image_stays_as_it_was_written(empty_store):
    odd = [
        "data:image/png;base64,",
        "data:image/png;base64,A",
        "data:image/png;base64,QR==",
        A + "\n",
        "data:;base64,é",
    ]
    conversations = [[saying(A)], *([saying(url)] for url in odd), [{"role": "user", "content": A}]]
    add(empty_store, "e", *conversations)
    assert (read(empty_store, "e"), stored(empty_store)) == (conversations, 1)


def test_a_message_that_an_older_release_stored_with_its_image_inside_is_read_and_shared(empty_store):
    with empty_store.transaction():
        prefixes.put(empty_store.db, [orjson.dumps(saying(A))])
    add(empty_store, "e", [saying(A), saying(B)])
    assert (read(empty_store, "e"), stored(empty_store)) == ([[saying(A), saying(B)]], 1)
