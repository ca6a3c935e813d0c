"""What Chromium shows of generated stores: many runs, many steps, and an episode of many calls."""

import contextlib
import io
import json
import re
from types import SimpleNamespace

import pytest
from PIL import Image
from playwright.sync_api import expect

from lightning_rl.images import data_url
from lightning_rl.records import Phase, Reward
from lightning_rl.store import Store
from support.command import Project
from support.pages import add, chart, fits_a_phone, step, ui, user
from support.vision import picture, saying

LONG = "a_very_long_name_" * 8
RUNS = ["slow", "fast", "moved", LONG, "five", "six", "seven"]
PIXEL = "data:image/gif;base64,R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw=="
TEMPLATE = "Answer the customer politely, and never promise a refund. " * 6


def add_episodes(store):
    pictures = [{"type": "image_url", "image_url": {"url": url}} for url in (PIXEL, "http://127.0.0.1:9/remote.png")]
    messages = [user([{"type": "text", "text": "Find the station"}, *pictures])]
    for place in range(200):
        asked = {"id": f"c{place}", "type": "function", "function": {"name": f"tool_{place}", "arguments": "{}"}}
        add(store, "long", messages, reply := {"role": "assistant", "content": None, "tool_calls": [asked]})
        result = json.dumps({"log": "nothing " * 100, "city": "Zürich" if place in (149, 179) else "Bern"})
        messages += [reply, {"role": "tool", "tool_call_id": f"c{place}", "content": result}]
    parts = [Reward(1, "right", agent="writer"), Reward(2, "style")]
    add(store, "team", [user("Write")], agent=LONG, rewards=parts, trained_step=1, task_id=LONG)
    for name in ("Ada", "Bo"):
        rated = [Reward(0.5, response_id=name)]
        add(store, name, [user(f"{TEMPLATE}\nI am {name}")], f"Hello, {name}", rewards=rated, phase=Phase.LIVE)
    Image.new("RGB", (400, 300), "teal").save(bitmap := io.BytesIO(), "BMP")
    old, new = picture(1, (640, 480)), data_url(bitmap.getvalue(), "bmp")
    drawing = data_url(b'<svg xmlns="http://www.w3.org/2000/svg"><script>alert(1)</script></svg>')
    add(store, "screens", [saying("old screen:", old, "new screen:", new, drawing, "What changed?")])
    add(store, "screens", [saying("Once more", old)])
    add(store, "tall", [saying(picture(2, (100, 200))), user("What changed?")])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("runs"))
    for place, name in enumerate(RUNS):
        (project.folder / name).mkdir()
        with contextlib.closing(Store(project.folder / name, create=True)) as store, store.transaction():
            store.state.training = {"seed": 0}
            own = {"port": place, "learner": {"learning_rate": 0.002 if name == "fast" else 0.001}}
            store.state.settings = {"steps": 20, "model": LONG, "reward_weights": {"style": 0.25}, **own}
            for number in range(1, 21 if place else 13):
                store.state.steps.append(
                    step(number, reward=number / 50 + place / 10, logprob_gap=None if number % 2 else 0.01)
                )
            for number in (0, 10):
                entry = {"step": number, "policy_version": number, "reward": 0.3 + number / 100, "episodes": 9}
                store.state.evaluations.append(entry | {"conditions": "same"})
            if not place:
                add_episodes(store)
    with ui(project, *RUNS) as served:
        (project.folder / "moved").rename(project.folder / "elsewhere")
        yield SimpleNamespace(url=served.url, folder=project.folder)
    project.close()


def test_runs_are_told_apart_and_one_that_has_moved_harms_no_other(runs, page):
    page.goto(runs.url)
    table = page.locator(".card", has_text="with the settings that differ")
    expect(table.locator("th").last).to_have_text("learner.learning_rate")
    expect(table.locator("th")).to_have_count(6)
    expect(table.locator("tr", has_text="slow")).to_contain_text("stopped at step 12 of 20")
    expect(table.locator("tr", has_text="fast")).to_contain_text(re.compile("finished.*20 min0.002"))
    expect(table).to_contain_text("moved cannot be read")
    expect(page.locator(".tile", has_text="Steps")).to_contain_text("60 s each, 12 min in all")
    lines = chart(page, "Reward").locator("path.line")
    assert len(set(lines.evaluate_all("lines => lines.map(line => getComputedStyle(line).stroke)"))) == 6
    for name in ("moved", LONG):
        page.get_by_label("Run", exact=True).select_option(name)
        expect(page.locator("h1")).to_contain_text(name)
        expect(lines).to_have_count(6)
        assert fits_a_phone(page)


def test_a_chosen_step_shows_its_own_values_or_none_and_a_poll_brings_only_new_ones(runs, page):
    page.goto(runs.url)
    legend = chart(page, "Reward").locator(".legend")
    expect(legend).to_contain_text("slow held-out 0.4 at step 10")
    chart(page, "Entropy").locator(".plot").press("End")
    page.keyboard.press("ArrowLeft")
    for text in ("slow training –", "fast training 0.48", "fast held-out –"):  # noqa: RUF001
        expect(legend).to_contain_text(text)
    expect(chart(page, "Log-probability gap").locator(".legend b")).to_have_text(["–"] * 6)  # noqa: RUF001

    with page.expect_response(re.compile("overview.run=1&held")) as idle:
        pass
    assert int(idle.value.headers.get("content-length", 0)) < 1000
    with contextlib.closing(Store(runs.folder / "seven")) as store:
        store.state.steps.append(step(21, reward=0.123))
    chart(page, "Entropy").locator(".plot").blur()
    expect(legend).to_contain_text("seven training 0.123")
    assert chart(page, "Reward").locator("path.line").last.get_attribute("d").count(",") == 21


def test_a_hit_opens_at_its_call_and_back_keeps_the_search(runs, page):
    page.goto(f"{runs.url}/episodes")
    page.get_by_label("Text").fill("ZÜRICH")
    page.keyboard.press("Enter")
    expect(page.locator("tbody mark")).to_have_text(["Zürich"])
    page.locator("tbody a.stop").click()
    expect(page.locator("#call-150 mark")).to_be_in_viewport()
    expect(page.locator("#call-150 [data-role=tool] b")).to_have_text("← tool_149")
    expect(page.locator("#call-100 [data-role=tool] b")).to_have_text("← tool_99")
    expect(page.locator("main")).not_to_contain_text("a new conversation")
    assert fits_a_phone(page)
    page.locator(".hits").get_by_role("link", name="180").click()
    expect(page.locator("#call-180 mark")).to_be_in_viewport()
    page.get_by_label("Go to call").fill("42")
    page.keyboard.press("Enter")
    expect(page.locator("#call-42")).to_be_in_viewport()

    page.locator("main img").scroll_into_view_if_needed()
    expect(page.locator("main img")).to_have_js_property("naturalWidth", 1)
    expect(page.locator("#call-0")).to_contain_text("remote.png (not loaded)")

    page.route("**/api/episodes?*", lambda _: None)  # however long the search takes
    for _ in range(3):
        page.go_back()
    expect(page.locator("tbody mark")).to_have_text(["Zürich"])
    expect(page.get_by_label("Text")).to_have_value("ZÜRICH")


def test_images_keep_their_places_are_loaded_once_and_tell_tasks_apart(runs, page):
    replies = []
    page.on("response", lambda reply: "/api/image" in reply.url and replies.append(reply))
    page.goto(f"{runs.url}/episodes/screens")
    parts = page.locator("#call-0 [data-role=user] > div > *")
    expect(parts).to_have_text(["old screen:", "", "new screen:", "", "an image that cannot be shown", "What changed?"])
    page.locator("#call-1").scroll_into_view_if_needed()
    for place, width in enumerate((640, 400, 640)):
        expect(page.locator("main img").nth(place)).to_have_js_property("naturalWidth", width)
    assert sorted((each.status, each.headers["content-type"], each.headers["cache-control"]) for each in replies) == [
        (200, "image/bmp", "private, max-age=86400, immutable"),
        (200, "image/png", "private, max-age=86400, immutable"),
        (400, "application/json; charset=utf-8", "no-store"),
    ]
    assert {each.headers["x-content-type-options"] for each in replies} == {"nosniff"}
    asked = ("", "hash=zz", f"hash={'0' * 64}")
    assert [page.request.get(f"{runs.url}/api/image?{query}").status for query in asked] == [400, 400, 404]

    page.get_by_role("link", name="Episodes").click()
    thumbnails = page.locator("tr", has_text="What changed?").locator("img")
    expect(thumbnails).to_have_count(3)
    for place, width in enumerate((64, 171, 171)):
        expect(thumbnails.nth(place)).to_have_js_property("naturalWidth", width)
    assert fits_a_phone(page)


def test_rewards_show_their_parts_and_a_thumb_on_a_trained_episode_is_only_a_mark(runs, page):
    page.goto(f"{runs.url}/episodes/team")
    expect(page.locator(".reward")).to_have_text(["style2 × 0.25", "rightfor writer1"])  # noqa: RUF001
    assert fits_a_phone(page)
    page.get_by_role("button", name="Thumbs down").click()
    expect(page.get_by_role("button", name="Thumbs down", pressed=True)).to_be_visible()
    page.get_by_role("link", name="Episodes").click()
    team = page.locator("tbody tr", has_text="Write")
    expect(team.get_by_label("Thumbs down")).to_be_visible()
    expect(team.locator(".figure").first).to_have_text("1.5style 2 × 0.25, writer's right 1")  # noqa: RUF001
    expect(page.locator("tr", has_text="Hello, Ada")).to_contain_text(re.compile("^…I am Ada.*0.5"))
    assert fits_a_phone(page)

    team.locator("a.stop").click()
    page.get_by_role("button", name="Thumbs down", pressed=True).click()
    expect(page.get_by_role("button", name=re.compile("Thumbs"), pressed=False)).to_have_count(2)
    expect(page.locator(".tile b").first).to_have_text("1.5")
