import gc
import shutil

import pytest
import torch
from hypothesis import HealthCheck, settings

from kernelsteps.runtime import backends, gpu, nvrtc, plan, sources, warm
from tests.runtime import stand_in_driver

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def _memory_given_back():
    """The workers share a card, and torch and CuPy keep whatever they have once used."""
    yield
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
        gpu.cupy().get_default_memory_pool().free_all_blocks()


@pytest.fixture(autouse=True)
def _bundled_sources(monkeypatch):
    """A test that switches to a reader's copy does not leave the next one there."""
    monkeypatch.setattr(sources, "_roots", (sources.BUNDLED,))


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    """No test reads the choices of whoever runs it, or adds to them."""
    monkeypatch.setenv("KERNELSTEPS_TUNING_FILE", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


@pytest.fixture
def in_simulator():
    with backends.use_backend("sim"):
        yield


@pytest.fixture
def races(in_simulator, monkeypatch):
    """Takes a GPU's paths with a mocked timer, and gains the timed names of each race."""
    from tests.bench.pretence import pretend_gpu  # slow to import, and most tests do not need it

    return pretend_gpu(monkeypatch)


@pytest.fixture
def compiler():
    return nvrtc.find((13, 12))


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELSTEPS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def edit(tmp_path):
    """edit(file, old, new) changes a file in a reader's copy of the course, which is in use."""
    root = tmp_path / "course"
    shutil.copytree(sources.BUNDLED / sources.INCLUDE_DIR, root / sources.INCLUDE_DIR)
    shutil.copy(sources.BUNDLED / sources.MARKER, root)
    sources.use_nearest(root)

    def change(file, old, new):
        text = sources.locate(file).read_text()
        assert old in text
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_text(text.replace(old, new))
        return root

    return change


@pytest.fixture
def replays(monkeypatch):
    """Gains an item for each call that is replayed, on either backend."""
    if backends.backend() == "sim":
        stand_in_driver.install(monkeypatch)
    calls, launch = [], plan.Launcher.launch
    monkeypatch.setattr(plan.Launcher, "launch", lambda *given: calls.append(launch(*given)))
    monkeypatch.setattr(warm._own, "kept", {})
    return calls
