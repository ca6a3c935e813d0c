"""What counts as an edit of an agent or a reward function that was given from Python."""

import os
import subprocess
import sys
from types import ModuleType

import pytest

from lightning_rl.commands.python_api.fingerprint import fingerprint


def loaded(source, file="script.py"):
    module = ModuleType("script")
    exec(compile(source, file, "exec"), vars(module))
    return module


@pytest.mark.parametrize(
    "source",
    [
        "def f(): return VALUE",
        "def f(bonus=VALUE): return bonus",
        "def f(*, bonus=VALUE): return bonus",
        "BONUS = VALUE\ndef f(): return [BONUS for _ in 'a']",
        "PROMPT = [{'role': 'system', 'content': 'VALUE'}]\ndef f(): m = list(PROMPT); m.append(1); return m",
        "def f(x): return x in {'a', 'VALUE'}",
        "def make(bonus): return lambda: bonus\nf = make(VALUE)",
        "def add(n): return add(n - 1) if n else VALUE\ndef f(): return add(1)",
        "import functools\n@functools.cache\ndef helper(): return VALUE\ndef f(): return helper()",
        "import functools\nf = functools.partial(lambda bonus: bonus, bonus=VALUE)",
        "import re\nPATTERN = re.compile('VALUE')\ndef f(x): return PATTERN.match(x)",
        "import types\nconfig = types.SimpleNamespace(bonus=VALUE)\ndef f(): return config.bonus",
        "import types\ntools = types.ModuleType('t')\ntools.add = lambda: VALUE\ndef f(): return tools.add()",
        "class A:\n def __init__(self, n): self.n = n\n def __call__(self): return self.n\nf = A(VALUE)",
        "class A:\n def run(self): return self.n\n @property\n def n(self): return VALUE\nf = A().run",
        "class A:\n @staticmethod\n def n(): return VALUE\nclass B(A): pass\ndef f(): return B().n()",
        "import dataclasses\n@dataclasses.dataclass(slots=True)\nclass A: n: int\na = A(VALUE)\ndef f(): return str(a)",
        "import pydantic\nclass A(pydantic.BaseModel): n: int = VALUE\ndef f(): return A().n",
    ],
)
def test_an_edit_is_noticed_and_a_move_is_not(source, monkeypatch):
    monkeypatch.setitem(sys.modules, "script", ModuleType("script"))
    first, edited = (fingerprint(loaded(source.replace("VALUE", value)).f) for value in ("1", "101"))
    moved = fingerprint(loaded("# A comment.\n\n" + source.replace("VALUE", "1"), "elsewhere.py").f)
    assert first == moved != edited


@pytest.mark.parametrize(
    "source",
    [
        "calls = 0\ndef f():\n global calls; calls += 1",
        "log = []\ndef note(): log.append(1)\ndef f(): note(); return len(log)",
        "stats = {'calls': 0}\ndef f(): stats['calls'] += 1",
        "cache = {}\ndef f(): cache[len(cache)] = 1",
        "def make(n=0):\n def f():\n  nonlocal n; n += 1\n return f\nf = make()",
        "class A:\n def __init__(s): s.n, s.log = 0, []\n def __call__(s): s.n += 1; s.log.append(1)\nf = A()",
        "import openai\nclient = openai.OpenAI(api_key='unused')\ndef f(): return client.chat.completions",
        "import itertools, random\nids, rng = itertools.count(), random.Random(0)\ndef f(): next(ids), rng.random()",
    ],
)
def test_running_the_function_is_no_edit(source):
    function = loaded(source).f
    before = fingerprint(function)
    function()
    assert fingerprint(function) == before


def test_a_frameworks_agent_is_the_same_in_every_process_until_its_prompt_changes():
    source = """
import lightning_rl
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from lightning_rl.commands.python_api.fingerprint import fingerprint

def known(word: str):
    "Looks a word up."
    return word in {"ash", "elm", "oak", "yew"}

for prompt in ("Be brief.", "Be thorough."):
    agent = create_agent(ChatOpenAI(model="m", api_key="unused"), [known], system_prompt=prompt)
    print(fingerprint(lightning_rl.wrap(agent, "question")))
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", source], env=os.environ | {"PYTHONHASHSEED": seed}).split()
        for seed in "12"
    )
    assert first == second
    assert first[0] != first[1]
