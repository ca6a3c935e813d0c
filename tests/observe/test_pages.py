"""Every page in Chromium: on a real training run under `ui`, and on live calls under `serve`."""

import contextlib
import math
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote, urlencode

import pytest
from playwright.sync_api import expect

from lightning_rl.store import Store
from support.command import Project, http
from support.gateway import stored
from support.pages import chart, figure, listed, printed_link, ui
from support.scripted import Say

HOSTILE = """<img src=x onerror=alert(1)></div><script>alert(2)</script>"'&amp;"""
KEY = {"LIGHTNING_RL_API_KEY": "the-users-own-key"}

AGENT = """
import string, time
while "Held out" in sys.argv[1] and not os.path.exists("watched"):  # the run must last until a page has shown it
    time.sleep(0.05)
stop = list(string.ascii_letters + string.digits)  # so that a random model ends its replies
first = ask(sys.argv[1], stop=stop)
ask(sys.argv[1], first, "And then?", stop=stop)
print("thinking about", sys.argv[1], file=sys.stderr)
print("done")
"""
REWARD = """
def low_ids(episode):
    return sum(call.response_ids[0] % 4 for call in episode.calls) / 6
"""


@pytest.fixture(scope="module")
def trained(browser, tmp_path_factory, tiny_model):
    """Six steps of the tiny model with branches, shown beside a run of the first format."""
    project = Project(tmp_path_factory.mktemp("dashboard"))
    project.tasks([{"question": f"Question {i}"} for i in range(12)])
    project.tasks([{"question": f"Held out {i}"} for i in range(3)], "held_out.jsonl")
    project.write("reward.py", REWARD)
    training = project.start(
        *("train", "--model", tiny_model(), "--engine", "embedded", "--dtype", "float32", "--max-context", 512),
        *("--tasks", "tasks.jsonl", "--eval-tasks", "held_out.jsonl", "--reward", "reward.py:low_ids"),
        *("--steps", 6, "--batch-size", 2, "--group-size", 2, "--branches", 2, "--credit", "branch"),
        *("--max-tokens", 24, "--set", "sinks=tensorboard", "--json", *project.agent(AGENT)),
    )
    with browser.new_page() as watching:
        watching.goto(printed_link(training))
        watched = watching.locator("h1").inner_text(), watching.url, http(watching.url).status
    project.write("watched", "")
    result = project.finish(training)
    shutil.copytree(Path(__file__).parents[1] / "compatibility/format-1/run", project.folder / "old")
    with contextlib.closing(Store(project.run_dir)) as store:
        episodes = [store.with_details(episode, {}) for group in store.groups() for episode in group]
    with ui(project, "run", "old") as served:
        branch = next(each for each in episodes if each.parent_id and each.branch_point)
        yield SimpleNamespace(
            url=served.url, project=project, result=result, episodes=episodes, branch=branch, watched=watched
        )
    project.close()


def test_while_training_the_printed_link_opens_the_page_and_nothing_else_does(trained):
    heading, address, without_secret = trained.watched
    assert (heading.split()[0], "key" in address, without_secret) == ("run", False, 401)


def test_a_healthy_run_has_no_finding_and_its_figures_reach_the_sink(trained, page):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert trained.project.status()["findings"] == []
    page.goto(trained.url)
    expect(page.locator(".healthy")).to_contain_text("No findings")
    scalars = EventAccumulator(str(trained.project.run_dir / "tensorboard")).Reload().Scalars("train/reward")
    assert [each.value for each in scalars] == pytest.approx([step["reward"] for step in trained.result.json["steps"]])


def test_the_overview_reads_out_steps_by_keyboard_and_overlays_runs(trained, page):
    steps, evals = trained.result.json["steps"], trained.result.json["evals"]
    page.goto(trained.url)
    expect(page.locator(".tile").first).to_contain_text(f"{figure(evals[0]['reward'])} → {figure(evals[-1]['reward'])}")
    expect(page.locator(".chart .plot")).to_have_count(7)
    expect(chart(page, "Reward").locator(".legend")).to_contain_text("old training 1.9")
    page.get_by_role("button", name="old in the charts").click()
    expect(chart(page, "Reward").locator("path.line")).to_have_count(1)

    chart(page, "Entropy").locator(".plot").focus()
    page.keyboard.press("Home")
    page.keyboard.press("ArrowRight")
    reward, (low, high) = figure(steps[1]["reward"]), map(figure, steps[1]["interval"])
    expect(chart(page, "Reward").locator(".legend")).to_contain_text(f"run training {reward} {low} to {high}")
    expect(chart(page, "Entropy").locator(".legend")).to_contain_text(figure(steps[1]["entropy"]))
    page.keyboard.press("Enter")
    page.wait_for_url("**/episodes?step=2")
    assert listed(page) == {each.id for each in trained.episodes if each.trained_step == 2}


def test_episodes_are_paged_filtered_and_opened_by_keyboard(trained, page):
    page.goto(f"{trained.url}/episodes")
    newest = listed(page)
    page.get_by_role("link", name="Older").click()
    page.wait_for_url("**before=*")
    assert len(newest) == 50
    assert listed(page) == {each.id for each in trained.episodes} - newest

    page.keyboard.press("/")
    page.keyboard.type("held OUT 1\n")
    page.wait_for_url("**/episodes?text=*")
    assert listed(page) == {each.id for each in trained.episodes if (each.phase, each.task_id) == ("eval", "1")}
    page.keyboard.press("j")
    page.keyboard.press("Enter")
    expect(page.locator(".message").first).to_contain_text("Held out 1")

    page.goto(f"{trained.url}/episodes?status=faild")
    expect(page.locator(".empty")).to_have_text("There is no status 'faild'. Did you mean 'failed'?")
    page.goto(f"{trained.url}/episodes/nobody")
    expect(page.locator(".empty")).to_contain_text("no episode with the id 'nobody'")


def test_an_episode_shows_each_message_once_with_advantages_tokens_and_stderr(trained, page):
    episode = next(each for each in trained.episodes if not each.parent_id and each.calls[1].advantage)
    first, second = episode.calls
    page.goto(f"{trained.url}/episodes/{episode.id}")
    expect(page.locator(".role")).to_have_text(["user", "model", "user", "model"])
    expect(page.locator("#call-1")).to_contain_text(f"advantage {second.advantage:+.3g}")
    expect(page.locator("#call-1")).to_contain_text("after 2 earlier messages")
    expect(page.locator("aside")).to_contain_text(f"thinking about {first.messages[0]['content']}")
    expect(page.locator(".span .clip")).to_have_text([re.compile(name) for name in ("episode", "call 0", "call 1")])

    tokens = page.locator("#call-0 .tokens span").all()
    chances = [float(token.get_attribute("title").removesuffix("% likely")) / 100 for token in tokens]
    assert sum(map(math.log, chances)) == pytest.approx(sum(first.logprobs), rel=0.02)
    assert tokens[-1].text_content().endswith(chr(first.response_ids[-1]))
    page.get_by_role("button", name="Tokens").click()
    expect(page.locator(".tokens")).to_have_count(0)


def test_a_group_is_a_tree_and_a_task_is_shown_before_and_after(trained, page):
    branch = trained.branch
    page.goto(f"{trained.url}/episodes/{branch.id}")
    expect(page.locator("#call-0")).to_contain_text("not trained: replayed")
    page.get_by_role("link", name="Its group").click()
    expect(page.locator(".columns > .card")).to_have_count(4)
    expect(page.locator(".columns [aria-current]")).to_contain_text(f"1 call replayed from {branch.parent_id[:8]}")
    own, parents = (
        page.locator(".twig", has_text=id[:8]).locator("[title='Call 1']").bounding_box()
        for id in (branch.id, branch.parent_id)
    )
    assert (own["x"], own["y"] > parents["y"]) == (parents["x"], True)

    page.get_by_role("link", name="Compare").click()
    expect(page.locator("tbody tr")).to_have_count(3)
    before, after = (each for each in trained.episodes if (each.phase, each.task_id) == ("eval", "2"))
    rewards = [figure(before.reward), figure(after.reward)]
    expect(page.locator("tr", has_text="Held out 2").locator(".figure").nth(1)).to_have_text(rewards[1])
    page.get_by_role("link", name="Held out 2").click()
    expect(page.locator(".sides .stop")).to_have_text([f"Episode {each.id[:8]}" for each in (before, after)])
    expect(page.locator(".sides .score")).to_have_text(rewards)


def test_an_old_run_shows_ids_for_want_of_a_tokenizer_and_takes_thumbs(trained, page):
    page.goto(f"{trained.url}/episodes")
    page.get_by_label("Run").select_option("old")
    page.wait_for_url("**/episodes?run=1")
    page.goto(f"{trained.url}/episodes/1c02fdc1e059dddf?run=1")
    expect(page.locator("main")).to_contain_text("Tokens are shown by id")
    expect(page.locator("#call-0 .tokens")).to_have_text("211 38 222")
    for name in ("Thumbs up", "Thumbs down"):
        page.get_by_role("button", name=name).press("Enter")
        expect(page.get_by_role("button", name=name, pressed=True)).to_be_focused()
    page.get_by_role("link", name="Compare").click()  # its evaluations were stored without their names
    expect(page.locator("tbody .figure")).to_have_text(["2.04", "1.34", "-0.7"])


def test_every_page_fits_a_phone_and_follows_the_theme(trained, page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    id = trained.branch.id
    for path in ("/", "/episodes", f"/episodes/{id}", "/compare", f"/compare?episode={id}", "/compare?task=0"):
        page.goto(trained.url + path)
        expect(page.locator("h1")).to_be_visible()
        assert page.locator("html").evaluate("root => root.scrollWidth") == 360, path
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 24)")
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")


def test_the_gateway_shows_live_calls_behind_the_key_and_hostile_text_stays_text(project, engine, page):
    owner = {"Authorization": "Bearer the-users-own-key"}
    named = owner | dict.fromkeys(("x-lightning-episode", "x-lightning-task", "x-lightning-agent"), HOSTILE)
    engine.script = lambda _: Say(HOSTILE, calls=[(HOSTILE, HOSTILE)], reasoning=HOSTILE)
    span = {"traceId": "1" * 32, "spanId": "2" * 16, "name": HOSTILE, "startTimeUnixNano": 1, "endTimeUnixNano": 2}
    span["attributes"] = [{"key": HOSTILE, "value": {"stringValue": HOSTILE}}]

    def stays_text(*places):
        for place in places:
            expect(page.locator(place).first).to_contain_text(HOSTILE)
        assert page.locator("main img, body script").count() == 0

    with project.serve("--engine", engine.url, env=KEY) as gateway:
        for path in ("/", "/episodes/x", "/static/app.js", "/api/episodes", "/api/image"):
            assert http(gateway.url + path).status == 401
        page.goto(f"{gateway.url}/episodes")
        expect(page.locator(".empty")).to_have_text("No episode matches.")
        page.get_by_label("Task").fill("half typed")

        assert gateway.chat(HOSTILE, headers=named).status == 200
        assert gateway.post("/v1/traces", {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}, named).status == 200
        assert gateway.post("/v1/rewards", {"episode_id": HOSTILE, "name": HOSTILE, "value": 2}, owner).status == 200
        stays_text("tbody a.stop", "tbody .short", "tbody small")
        expect(page.get_by_label("Task")).to_have_value("half typed")
        expect(page.get_by_label("Task")).to_be_focused()

        page.locator("tbody a.stop").click()
        stays_text(
            "h1", ".tile a", ".about .chip", ".message", ".tool-call b", ".reply details", ".reward", "summary.span"
        )
        assert page.url.endswith(quote(HOSTILE, safe="()'"))
        page.get_by_role("button", name="Thumbs up").click()
        expect(page.locator(".tile b").first).to_have_text("3")
        assert stored(project, HOSTILE).reward == 3
        page.get_by_role("link", name="Its group").click()
        page.wait_for_url("**/compare?*")
        stays_text("h1", ".message", ".tool-call")
        page.goto(f"{gateway.url}/episodes?{urlencode(dict.fromkeys(('text', 'task', 'agent'), HOSTILE))}")
        stays_text("tbody a.stop")

        engine.script = lambda _: Say(edit=lambda reply: reply["choices"][0].pop("logprobs"))
        gateway.chat("Dots", headers=owner | {"x-lightning-episode": ".."})
        with contextlib.closing(Store(project.run_dir)) as store:
            decision = {"time": 0, "action": "rejected", "version": 1, "served": 0, "by": "gate", "reason": HOSTILE}
            store.state.decisions.append(decision)
        page.goto(gateway.url)
        stays_text("section:has-text('decisions') td.prose")
        expect(page.locator(".finding")).to_contain_text("Of 2 calls, 1 were trainable")
        page.locator(".finding a").click()
        page.get_by_role("link", name="Dots").click()
        expect(page.locator("h1")).to_have_text("Episode ..")
    expect(page.get_by_role("status")).to_contain_text("Not updating")


def test_the_prompt_page_shows_what_each_version_changed_and_feedback_stays_text(project, engine, page):
    project.tasks([{"question": f"{HOSTILE} {number}", "answer": "42"} for number in range(3)])
    project.write("reward.py", f"import lightning_rl\nscore = lambda: lightning_rl.Feedback(1, {HOSTILE!r})")
    project.write(
        "rules.py",
        f"""
        from lightning_rl import PromptChange, hookimpl

        @hookimpl(specname="prompt")
        def rules(instructions):
            return PromptChange({{"": "Kept.\\n" + ({HOSTILE!r} if instructions else "Dropped.")}})
        """,
    )
    project.run(
        *("train", "--improve", "prompt", "--set", "prompt.methods=examples,rules.py", "--engine", engine.url),
        *("--tasks", "tasks.jsonl", "--reward", "reward.py:score", "--steps", 2, "--batch-size", 1, "--group-size", 1),
        *project.agent(),
    )
    with ui(project, "run") as served:
        page.goto(served.url)
        expect(page.locator(".tiles")).to_contain_text("Added to a prompt")
        page.get_by_role("link", name="Prompt").click()
        expect(page.locator("del")).to_have_text("Dropped.")
        expect(page.locator("ins")).to_have_text(HOSTILE)
        expect(page.locator("section:has-text('1 new example')")).to_contain_text(f"User: {HOSTILE}")
        page.get_by_role("link", name="Its episode").click()
        expect(page.locator("aside")).to_contain_text(f"Comment: {HOSTILE}")
        page.get_by_role("link", name="example 1").click()
        expect(page.locator(".tiles")).to_contain_text("step 1")


def test_ui_keeps_the_gateways_rules_of_access_and_names_bad_input(project):
    assert "not a run directory" in project.run("ui", ".", code=2).stderr
    shutil.copytree(Path(__file__).parents[1] / "compatibility/format-1/run", project.run_dir)
    assert "Set LIGHTNING_RL_API_KEY" in project.run("ui", "run", "--host", "0.0.0.0", code=2).stderr
    owner, reward = {"x-api-key": "the-users-own-key"}, {"episode_id": "1c02fdc1e059dddf", "value": 1}
    with ui(project, "run", env=KEY) as served:
        assert served.post("/api/thumb?id=1c02fdc1e059dddf&thumb=up", {}).status == 401
        assert served.post("/api/thumb?id=1c02fdc1e059dddf&thumb=left", {}, owner).status == 400
        refused = http(served.url + "/static/style.css")
        assert (refused.status, refused.headers["WWW-Authenticate"][:5]) == (401, "Basic")
        assert "default-src 'none'" in http(served.url, headers=owner).headers["Content-Security-Policy"]
        assert http(served.url + "/api/episodes?run=1", headers=owner).status == 400
        assert served.post("/v1/rewards", reward).status == 401
        assert served.post("/v1/rewards", reward, owner | {"Origin": "http://other.example"}).status == 403
        assert served.post("/v1/rewards", reward | {"value": "up"}, owner).status == 400
        assert served.post("/v1/rewards", reward | {"episode_id": "nobody"}, owner).status == 404
        assert "Choose another --port" in project.run("ui", "run", "--port", served.url.split(":")[2], code=2).stderr
    assert stored(project, "1c02fdc1e059dddf").reward == pytest.approx(2.11)
