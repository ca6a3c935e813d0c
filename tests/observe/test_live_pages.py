"""What Chromium shows of `serve`: rewards over time, thumbs that teach, and signing in."""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import expect

from lightning_rl.store import Store
from support import require
from support.command import http
from support.gateway import stored
from support.pages import chart, fits_a_phone, listed, printed_link

KEY = 'the user\'s; own "key"'
ELSEWHERE = """
import json, subprocess, sys
from playwright.sync_api import sync_playwright
from support.command import http

program, arguments, key = json.loads(sys.argv[1])
for words in ("link set lo up", "address add 192.0.2.7/32 dev lo"):
    subprocess.run(["ip", *words.split()], check=True)
command = [sys.executable, "-m", "lightning_rl", "ui", "run", "--host", "192.0.2.7", "--port", "0"]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as ui, sync_playwright() as playwright:
    try:
        url, page = ui.stdout.readline().strip(), playwright.chromium.launch(executable_path=program, args=arguments)
        page = page.new_page(http_credentials={"username": "anyone", "password": "wrong"})
        seen = {"without": [http(url + path).status for path in ("", "static/app.js", "api/episodes")]}
        page.goto(url + "episodes/1c02fdc1e059dddf")
        seen["problem"] = page.get_by_role("alert").inner_text()
        page.get_by_label("Key").fill(key)
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Thumbs up").click()
        seen["pressed"] = page.get_by_role("button", name="Thumbs up", pressed=True).inner_text()
        print(json.dumps(seen | {"url": page.url.replace(url, "/"), "host": url.split(":")[1]}))
    finally:
        ui.terminate()
"""


def test_posted_rewards_make_a_curve_and_thumbs_teach_until_their_step(project, engine, page):
    settings = ["prompt.live_examples=true", "live.batch_episodes=6", "live.settle_seconds=0"]
    flags = ["--learn", "--improve", "prompt", "--engine", engine.url, *(f"--set={each}" for each in settings)]

    def press(episode, name, pressed=True):
        page.goto(f"{served.url}/episodes/{episode}")
        page.get_by_role("button", name=name).click()
        expect(page.get_by_role("button", name=name, pressed=pressed)).to_be_visible()

    with project.serve(*flags) as served:
        page.goto(served.url)
        expect(page.locator(".empty")).to_contain_text("A curve begins with the first reward")
        for number in range(7):
            reply = served.chat(f"Question {number}", f"e{number}")
            served.post(f"/v1/episodes/e{number}/end", {})
            if number < 4:
                served.post("/v1/rewards", {"response_id": reply.json["id"], "value": number / 10})
        expect(chart(page, "Live reward")).to_contain_text("over 4 scored episodesmean 0.3")
        expect(page.locator("h1 ~ .chip")).to_have_text("serving")
        assert fits_a_phone(page)
        chart(page, "Live reward").locator(".plot").press("Home")
        expect(chart(page, "Live reward").locator(".legend b")).to_have_text("0")
        page.keyboard.press("Enter")
        page.wait_for_url("**/episodes?*")
        assert listed(page) == {"e0"}

        served.post("/v1/rewards", {"episode_id": "e0", "name": "thumbs", "value": 0, "comment": "Billing"})
        press("e0", "Thumbs up")
        press("e0", "Thumbs up", pressed=False)
        expect(page.locator("aside")).to_contain_text("the one named “thumbs” stays")
        expect(page.locator(".reward", has_text="thumbs")).to_have_text("thumbs0Comment: Billing")
        press("e4", "Thumbs down")
        press("e4", "Thumbs down", pressed=False)
        press("e5", "Thumbs down")
        press("e6", "Thumbs up")
        expect(page.locator(".tiles")).to_contain_text("trained in step 1")
        press("e6", "Thumbs down")
    episodes = [stored(project, f"e{number}") for number in (4, 5, 6)]
    assert [(each.reward, each.trained_step) for each in episodes] == [(None, None), (0, 1), (1, 1)]
    with contextlib.closing(Store(project.run_dir)) as store:
        assert store.state.steps.latest()["prompt"]["new_examples"] == 1


def test_a_wrong_link_leads_to_signing_in_and_the_cookie_opens_only_the_pages(project, engine, page):
    project.tasks(1)
    running = project.start(
        "eval", "--engine", engine.url, "--tasks", "tasks.jsonl", *project.agent("import time; time.sleep(600)")
    )
    url, _, key = printed_link(running).partition("/?key=")
    assert page.goto(f"{url}/episodes?phase=eval&key=0123").status == 401
    expect(page.locator("form")).to_contain_text("That key is wrong. Open the link that the command printed")
    assert fits_a_phone(page)
    page.get_by_label("Key").fill(key)
    page.get_by_role("button", name="Sign in").click()
    expect(page.locator("h1")).to_have_text("Episodes")
    assert page.url == f"{url}/episodes?phase=eval"

    (cookie,) = page.context.cookies()
    held = {"Cookie": f"{cookie['name']}={cookie['value']}"}
    assert [http(url + path, headers=held).status for path in ("/api/episodes", "/metrics")] == [200, 401]
    assert key not in cookie["value"]
    for elsewhere in ("//other.example", "/\\other.example", "http://other.example"):
        reply = page.request.post(f"{url}/api/sign-in", form={"key": key, "next": elsewhere}, max_redirects=0)
        assert (reply.status, reply.headers["location"]) == (303, "/")
    running.terminate()
    project.finish(running, code=None)


def test_on_an_address_other_than_loopback_the_pages_need_the_key(project, chromium):
    """The address exists only in a network namespace of the test's own."""
    apart = ["unshare", "--map-root-user", "--net"]
    require(shutil.which("ip") and not subprocess.run([*apart, "true"], check=False).returncode, "ip and unshare")
    shutil.copytree(Path(__file__).parents[1] / "compatibility/format-1/run", project.run_dir)
    source = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})\n{ELSEWHERE}"
    argv, env = [*apart, sys.executable, "-c", source, json.dumps([*chromium, KEY])], {"LIGHTNING_RL_API_KEY": KEY}
    assert json.loads(subprocess.check_output(argv, cwd=project.folder, env=project.env | env)) == {
        "without": [401, 401, 401],
        "problem": "That key is wrong.",
        "pressed": "Thumbs up",
        "url": "/episodes/1c02fdc1e059dddf",
        "host": "//192.0.2.7",
    }
