"""What the dashboard's tests share: `ui`, parts of its pages, and stores with known contents."""

import contextlib
import re

from lightning_rl.records import Call, Episode, Phase, Status
from support.command import Served, eventually


@contextlib.contextmanager
def ui(project, *runs, **options):
    process = project.start("ui", *runs, "--port", 0, **options)
    url = process.stdout.readline().strip().removesuffix("/")
    assert url, process.log.read_text()
    yield Served(url, process)
    process.terminate()
    assert "Traceback" not in project.finish(process).stderr


def printed_link(process):
    return eventually(lambda: re.search(r"dashboard: (\S+)\n", process.log.read_text()) or process.poll(), 300)[1]


def figure(value):
    return f"{value:.3g}"


def chart(page, title):
    return page.locator(".chart", has=page.get_by_role("heading", name=re.compile(f"^{title}")))


def listed(page):
    page.locator("h1").wait_for()
    return {link.get_attribute("href").rpartition("/")[2] for link in page.locator("tbody a.stop").all()}


def fits_a_phone(page):
    usual = page.viewport_size
    page.set_viewport_size({"width": 360, "height": 700})
    width = page.locator("html").evaluate("root => root.scrollWidth")
    page.set_viewport_size(usual)
    return width == 360


def user(text):
    return {"role": "user", "content": text}


def add(store, id, messages=(), reply="Fine.", agent=None, rewards=(), **facts):
    """Adds a call, and its episode if that is new. The reply is text, or a whole message."""
    store.add_episode(Episode(**{"id": id, "task_id": "t", "phase": Phase.TRAIN, "status": Status.COMPLETED} | facts))
    response = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
    store.add_calls([Call(episode_id=id, response_id=id, messages=list(messages), response=response, agent=agent)])
    store.put_rewards(id, rewards)


def step(number, **changes):
    """A healthy one."""
    counts = {"episodes": 64, "groups": 8, "groups_with_signal": 6, "tokens_flat": 900, "tokens_packed": 300}
    counts |= {"tokens_sampled": 640, "calls": {"recorded": 64, "trainable": 64, "skipped": {}}}
    figures = {"reward": 0.5, "interval": [0.4, 0.6], "entropy": 1, "logprob_gap": 1e-6}
    times = {"seconds": 60, "learner_seconds": 20, "time": 60.0 * number}
    return {"step": number, "policy_version": number, **counts, **figures, **times} | changes
