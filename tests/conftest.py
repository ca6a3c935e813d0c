import contextlib
import functools
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from lightning_rl.store import Store
from lightning_rl.store.connection import point
from lightning_rl.system.keys import PASSWORD_VARIABLE
from support import postgres
from support.command import Project
from support.provider import Provider
from support.quick_starts import templates
from support.scripted import ScriptedEngine
from support.tiny import write_model
from support.vision import write_vision_model

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The developer's own keys, addresses and collectors must not reach a test, and nothing reports home.
for name in [
    name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_", "AZURE_", "OTEL_", "RAY_", "PG"))
]:
    del os.environ[name]
os.environ.pop("LIGHTNING_RL_API_KEY", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.update(DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1", LITELLM_LOCAL_MODEL_COST_MAP="True")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # pytest's workers fill the cores
# A shell's background jobs ignore Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def quick_starts():
    with templates() as variables:
        yield variables


@pytest.fixture
def project(request, tmp_path):
    """A user's folder. The test fails if it leaves a process behind."""
    made = Project(tmp_path)
    if not request.node.get_closest_marker("own_processes"):
        made.env |= request.getfixturevalue("quick_starts")
    yield made
    made.close()


@pytest.fixture
def engine():
    with ScriptedEngine() as scripted:
        yield scripted


@pytest.fixture
def gateway(project, engine):
    """`lightning-rl serve` in front of the scripted engine."""
    with project.serve("--engine", engine.url) as served:
        yield served
    assert "Traceback" not in project.log("gateway")


@pytest.fixture(scope="session")
def database():
    with contextlib.closing(postgres.Server()) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def empty_store(request, tmp_path, monkeypatch):
    """That of the run directory `tmp_path`, in each kind of database."""
    if request.param == "postgres":
        monkeypatch.setenv(PASSWORD_VARIABLE, postgres.PASSWORD)
        point(tmp_path, request.getfixturevalue("database").url())
    with contextlib.closing(Store(tmp_path, create=True)) as made:
        yield made


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random model of a family."""
    return functools.cache(lambda family="llama", seed=0: write_model(tmp_path_factory.mktemp(family), family, seed))


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """The same, of a family that takes images."""
    return functools.cache(lambda family="idefics3": write_vision_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def scripted_training(engine, tiny_model):
    """The start of a `train` command with a real learner, whose calls the scripted engine answers."""
    return [
        *("train", "--model", tiny_model(), "--engine", engine.url, "--set", "preflight=false"),
        "--set=learner.mask_outliers=false",  # its log-probabilities are made up
        *("--tasks", "tasks.jsonl", "--reward", "exact", "--steps", 1, "--batch-size", 2, "--group-size", 4),
    ]


@pytest.fixture
def provider(project):
    """The user's own provider. Agents find its address in PROVIDER, as if it were written in their code."""
    with Provider() as server:
        project.env["PROVIDER"] = server.url
        yield server
