import os
import signal
import sys
from collections import Counter
from random import Random
from types import SimpleNamespace

import pytest
import yaml
from fake_server import FakeServer
from helpers import FAKES, ROOT, spare_port, write_model
from hypothesis import HealthCheck, settings

from dsv4lab import experiments, profile, workspace
from dsv4lab.lab import Lab
from dsv4lab.runs import Run
from dsv4lab.server import registry

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
INSTALLED = workspace.cache()
# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


def is_installed(folder):
    """Whether an experiment is there, with those that it builds on."""
    declared = experiments.every().get(folder)
    if declared and declared.missing():
        return False
    return (workspace.PACKAGE / "experiments" / folder / "__init__.py").exists()


def pytest_ignore_collect(collection_path):
    """The tests of an experiment go with it."""
    is_of_an_experiment = collection_path.parent == ROOT / "tests" / "experiments"
    if is_of_an_experiment and collection_path.is_dir() and not is_installed(collection_path.name):
        return True
    return None


def pytest_runtest_setup(item):
    """`needs("audit")` skips a test without the audit, and `needs()` without any experiment."""
    for marker in item.iter_markers("needs"):
        missing = [name for name in marker.args if not is_installed(name)]
        if missing or (experiments.removed() and not marker.args):
            pytest.skip("an experiment that it needs has been removed")


def pytest_collection_modifyitems(items):
    """Start with the files that have most slow tests, so that no worker is left with a long one."""
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow[item.path])


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own outputs and servers, and shares only what takes long to make."""
    cache = tmp_path / "cache"
    cache.mkdir()
    shared = {name: INSTALLED / name for name in ("engines", "models", "wheels")}
    shared |= {name: tmp_path_factory.getbasetemp() / name for name in ("published", "redrawn")}
    for name, folder in shared.items():
        folder.mkdir(parents=True, exist_ok=True)
        (cache / name).symlink_to(folder)
    for name in (*profile.variables({}), "DSV4LAB_OUT", "DSV4LAB_HOME", "VLLM_API_KEY"):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    own = {"DSV4LAB_CACHE": str(cache), "REPRO_DIR": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    own["OMP_NUM_THREADS"] = "1"  # tests fill every core, so an engine's threads would only wait
    own["TORCH_COMPILE_DISABLE"] = "1"  # or vLLM spends a minute compiling its sampler
    for name, value in (own | workspace.NO_TELEMETRY).items():
        monkeypatch.setenv(name, value)
    yield
    os.environ["DSV4LAB_CACHE"] = str(cache)
    for server in registry.known():
        server.stop()
    if pyplot := sys.modules.get("matplotlib.pyplot"):  # or the next test draws on these axes
        pyplot.close("all")


@pytest.fixture(autouse=True)
def seeded_runs(request, monkeypatch):
    """The runs that a test makes in its own process get the same seeds each time."""
    draw = Random(request.node.originalname).randrange
    monkeypatch.setattr("dsv4lab.runs.secrets", SimpleNamespace(randbelow=draw))


@pytest.fixture
def serve():
    servers = []

    def start(kind=FakeServer, *arguments, **options):
        servers.append(kind(*arguments, **options).start())
        return servers[-1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def toy(tmp_path):
    """The path of a profile whose engine is the fake one, which starts at once."""
    python = tmp_path / "engine" / "python"
    python.parent.mkdir()
    python.write_text(f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{FAKES}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    settings = {
        "model": {"dir": str(write_model(tmp_path / "weights", index_topk=512))},
        "engine": {
            "python": str(python),
            "flags": {"max-model-len": 8192},
            "env": {"FAKE_TRIGGER": str(tmp_path / "trigger")},
            "health_timeout_s": 5,
            "stop_timeout_s": 1,
        },
        "needle": {"lengths": [512, 1024], "depths": [0, 1], "seed": 1},
    }
    path = tmp_path / "toy.yaml"
    path.write_text(yaml.safe_dump(settings))
    return path


@pytest.fixture
def compose(toy, tmp_path, monkeypatch):
    """The settings that launch through the fake Docker Compose."""
    program = tmp_path / "engine" / "docker-compose"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{FAKES / "docker_compose.py"}" "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    return ["engine.launcher=compose", f"engine.port={spare_port()}"]


@pytest.fixture
def lab_for(toy):
    def make(*settings, stage="needle"):
        loaded = profile.load(toy, settings)
        return Lab(Run.create(loaded), loaded, stage)

    return make
