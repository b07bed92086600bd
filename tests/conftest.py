import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub.errors import OfflineModeIsEnabled
from hypothesis import HealthCheck, settings

from retime_nb.cli.app import main
from retime_nb.conversion.video import keeping_priority
from retime_nb.demo.dataset import write_demo_dataset

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("user-cache")
    os.environ["RETIME_CACHE_DIR"] = str(cache)
    if "PYTEST_XDIST_WORKER" in os.environ:  # a run's workers encode each frame only once
        features = tmp_path_factory.getbasetemp().parent / "features"
        features.mkdir(exist_ok=True)
        (cache / "features").symlink_to(features)


@pytest.fixture(autouse=True)
def _usual_priority():
    """Tests start AV1 encoders of their own."""
    with keeping_priority():
        yield


@pytest.fixture(scope="session")
def reference():
    folder = os.environ.get("RETIME_REFERENCE_DIR")
    if not folder:
        pytest.skip("RETIME_REFERENCE_DIR does not name the real datasets")
    return Path(folder).resolve(strict=True)


@pytest.fixture(scope="session")
def real(reference):
    return reference / "data"


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo dataset. Tests that change it work on a copy."""
    return write_demo_dataset(tmp_path_factory.mktemp("demo") / "pick_place")


def unreachable(*arguments, **options):
    raise OfflineModeIsEnabled


@pytest.fixture
def without_weights(tmp_path, monkeypatch):
    """A machine that is offline, and has neither DINOv2's weights nor any stored features."""
    hub_cache = str(tmp_path / "hub-cache")
    monkeypatch.setenv("RETIME_CACHE_DIR", str(tmp_path / "user-cache"))
    monkeypatch.setenv("HF_HUB_CACHE", hub_cache)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", hub_cache)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # Older clients copy the constant when they are imported.
    monkeypatch.setattr("huggingface_hub.file_download.HF_HUB_CACHE", hub_cache, raising=False)
    # They also look at HF_HUB_OFFLINE only when they make a session, which may have happened.
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", unreachable)
    monkeypatch.setattr("retime_nb.vision.weights._failures", [])
    monkeypatch.setattr("retime_nb.vision.features._encoders", {})


@pytest.fixture
def retime(capfd):
    """Run the command in this process. An exception that would show a traceback fails the test."""

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        assert "Traceback" not in err, err
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run


@pytest.fixture(scope="session")
def retime_command():
    """The start of a command line that runs `retime` in a process of its own."""
    return [sys.executable, "-c", "from retime_nb.cli.app import main; main()"]
