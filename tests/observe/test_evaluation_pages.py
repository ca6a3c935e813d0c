"""What Chromium shows of real `eval` and `train` commands, whose calls the scripted engine answers."""

import json
import re
from contextlib import closing

from playwright.sync_api import expect

from lightning_rl.store import Store
from support.command import eventually
from support.pages import fits_a_phone, printed_link, ui

WAITING_AGENT = """
import time
while sys.argv[1] == "q2" and not os.path.exists("watched"):
    time.sleep(0.05)
print(ask(sys.argv[1]))
"""
RULES = """
from lightning_rl import PromptChange, hookimpl

@hookimpl(specname="prompt")
def rules(instructions):
    return PromptChange({"": instructions.get("", "Try") + " harder"})
"""


def tile(page, label):
    return page.locator(".tile", has_text=label)


def test_eval_shows_its_progress_and_score_and_is_compared_only_with_its_like(project, engine, page):
    engine.script = lambda body: "41" if "q0" in json.dumps(body["messages"]) else "42"
    project.tasks(3)
    project.tasks([{"question": "Another", "answer": "42"}], "other.jsonl")
    flags = ["--engine", engine.url, "--reward", "exact", *project.agent(WAITING_AGENT)]
    running = project.start("eval", "--tasks", "tasks.jsonl", "--group-size", 2, *flags)
    page.goto(printed_link(running))
    expect(page.locator("main")).to_contain_text("4 of 6 episodes, with a mean reward of 0.5 so far")
    expect(page.locator(".chart")).to_have_count(0)
    project.write("watched", "")
    expect(tile(page, "Evaluated reward")).to_contain_text("0.667version 0, on 3 tasks, 6 episodes")
    project.finish(running)

    project.run("eval", "--tasks", "other.jsonl", "--max-tokens", 9, *flags)
    assert "tasks.jsonl (other conditions)" in project.run("status", "run").stdout
    with ui(project, "run") as served:
        page.goto(served.url)
        expect(tile(page, "Evaluated reward").locator("b")).to_have_text("1")
        row = page.locator("tr", has_text="tasks.jsonl")
        expect(row.locator(".chip")).to_have_text(["other tasks", "max_tokens: 1024"])
        assert fits_a_phone(page)
        row.get_by_role("link", name="0.667").click()
        tile(page, "Failing").click()
        expect(page.locator("td.answer")).to_have_text(["41expected 42"])
        assert fits_a_phone(page)
        page.get_by_role("link", name="q0").click()  # "Another" has the same id
        expect(page.locator(".sides .score")).to_have_text(["0", "0"])
        page.get_by_role("link", name="Its episodes").click()
        expect(page.locator("tbody a.stop")).to_have_text(["q0", "q0"])


def test_a_slow_page_still_gets_the_last_score_of_a_training_run(project, engine, page):
    engine.script = lambda body: "42"
    project.tasks([{"question": "Trained on", "answer": "42"}])
    project.tasks(3, "held_out.jsonl")
    running = project.start(
        *("train", "--improve", "prompt", "--engine", engine.url, "--reward", "exact", "--steps", 1),
        *("--tasks", "tasks.jsonl", "--eval-tasks", "held_out.jsonl", "--batch-size", 1, "--group-size", 1),
        *project.agent(WAITING_AGENT),
    )
    page.add_init_script("let now = 0; performance.now = () => (now += 60000)")  # each load seems to take a minute
    page.goto(printed_link(running))
    expect(page.locator("main")).to_contain_text("2 of 3 episodes")
    project.write("watched", "")
    expect(tile(page, "Held-out reward")).to_contain_text("version 0 → 1, on 3 tasks", timeout=90_000)
    project.finish(running)


def test_a_command_does_not_wait_for_a_page_that_has_left_the_overview(project, engine, page):
    project.tasks(3)
    flags = ["--engine", engine.url, "--reward", "exact", *project.agent(WAITING_AGENT)]
    running = project.start("eval", "--tasks", "tasks.jsonl", *flags)
    page.add_init_script("window.setTimeout = () => {}")  # it polls once, so no poll is under way as it leaves
    page.goto(printed_link(running))
    expect(page.locator("h1")).to_contain_text("run")
    with closing(Store(project.run_dir)) as store:
        assert store.state.watched
        page.get_by_role("link", name="Episodes", exact=True).click()
        eventually(lambda: not store.state.watched)
    project.write("watched", "")
    assert "Waiting" not in project.finish(running).stderr


def test_a_trained_run_shows_later_evaluations_its_promoted_version_and_a_resume(project, engine, page):
    def by_instructions(body):
        is_cut_short = body.get("max_completion_tokens", body.get("max_tokens")) == 1
        return "42" if len(body["messages"]) > 1 and not is_cut_short else "4"

    engine.script = by_instructions
    project.tasks([{"question": f"Question number {i}", "answer": "42"} for i in range(8)])
    project.tasks([{"question": f"Question held {i}", "answer": "42"} for i in range(4)], "held_out.jsonl")
    project.write("rules.py", RULES)
    command = [
        *("train", "--improve", "prompt", "--engine", engine.url, "--reward", "exact", "--set=prompt.methods=rules.py"),
        *("--tasks", "tasks.jsonl", "--eval-tasks", "held_out.jsonl", "--batch-size", 2, "--group-size", 1, "--json"),
    ]
    trained = project.run(*command, "--steps", 2, *project.agent()).json
    project.run("promote", "run", 1)
    with ui(project, "run") as served:
        page.goto(served.url)
        expect(page.locator("main")).to_contain_text("Version 1 is served, and has not been evaluated")
        expect(page.locator("main")).to_contain_text("“Best” scored highest on one half of the held-out tasks, with 1")
        project.run("eval")
        expect(tile(page, "Held-out reward")).to_contain_text("0 → 1version 0 → 1, on 4 tasks")
        expect(page.locator("tr", has_text="by eval").locator(".chip")).to_have_text(["served", "by eval"])
        status = project.status()
        assert status["evals"] == trained["evals"]
        assert [(each["step"], each["reward"]) for each in status["other_evals"]] == [(1, 1)]
        page.get_by_role("link", name="Compare").click()
        expect(page.locator("h1")).to_contain_text("version 0 against version 1")
        page.get_by_label("After").select_option(label="Version 2: 1")
        expect(page.locator("h1")).to_contain_text("version 0 against version 2")

        project.run(*command, "--steps", 3, "--max-tokens", 1, *project.agent())
        page.goto(served.url)
        expect(tile(page, "Held-out reward").locator("b")).to_have_text("0 → 0")
        expect(page.locator(".chart h2").first).to_contain_text("the conditions changed after step 2")
        expect(page.get_by_text("max_tokens: 1024")).to_have_count(3)
        page.get_by_role("link", name="Compare").click()
        expect(tile(page, "Still failing").locator("b")).to_have_text("4")
        page.get_by_role("link", name="Question held 0").click()
        expect(page.locator(".sides .score")).to_have_text(["0", "0"])
        expect(page.locator(".sides h2 small")).to_have_text(["version 2", "version 3"])


def test_episodes_that_all_crash_or_time_out_are_a_finding_with_the_cause(project, engine, page):
    project.tasks(3)
    flags = ["--engine", engine.url, "--tasks", "tasks.jsonl", "--reward", "exact"]
    project.run("eval", *flags, *project.agent("{}[ask(sys.argv[1])]"), code=1)
    assert (
        "All evaluated episodes fail. KeyError: '42'. Of the latest 3, 3 crash." in project.run("status", "run").stdout
    )
    with ui(project, "run") as served:
        page.goto(served.url)
        page.locator(".finding", has_text="KeyError: '42'").get_by_role("link").click()
        expect(page.locator(".finding h2")).to_have_text("KeyError: '42'")

        training = ["train", "--improve", "prompt", "--steps", 1, "--batch-size", 1, "--group-size", 2, "--timeout", 2]
        told = project.run(*training, *flags, *project.agent("import time; ask(sys.argv[1]); time.sleep(600)")).stderr
        page.goto(served.url)
        expect(page.locator(".finding")).to_have_text(
            [re.compile("All training .* after 2 sOf the latest 2, 2 time out.*--timeout")]
        )
    assert "All training episodes fail" in told
