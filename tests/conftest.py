"""What every test shares: the `gpu` marker, seeds, and a compile cache of the run's own."""

import dataclasses
import gc
import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite(
    "assembly",
    "attention_oracle",
    "benching",
    "configured",
    "expert_oracle",
    "expert_routes",
    "gradients",
    "microscaling",
    "oracle",
    "preparing",
    "routes",
    "training",
)

settings.register_profile(
    "scalemul",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    # The fixtures that property tests take hold no state.
    suppress_health_check=[
        HealthCheck.function_scoped_fixture,
        HealthCheck.too_slow,
    ],
)
settings.load_profile("scalemul")


def pytest_addoption(parser):
    parser.addoption(
        "--half", type=int, choices=(0, 1), help="only every other test, from this one"
    )


@pytest.hookimpl(trylast=True)  # so that it halves what -m and -k leave
def pytest_collection_modifyitems(config, items):
    if (first := config.getoption("half")) is not None:
        config.hook.pytest_deselected(items=items[1 - first :: 2])
        items[:] = items[first::2]


def pytest_collection_finish():
    gc.freeze()  # or each full collection would go through torch's and pytest's objects


def pytest_configure(config):
    gc.set_threshold(20_000)
    # A silent fall to a slower kernel would let a test pass on the wrong one.
    config.addinivalue_line("filterwarnings", "error:scalemul cannot load")
    if "SCALEMUL_CACHE_DIR" not in os.environ:  # xdist's workers start later and inherit it
        folder = tempfile.TemporaryDirectory(prefix="scalemul-cache-")
        os.environ["SCALEMUL_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)
    # The tests must not meet the tables, overrides or plugins of whoever runs them.
    tables = tempfile.TemporaryDirectory(prefix="scalemul-tuned-")
    config.add_cleanup(tables.cleanup)
    os.environ.update(SCALEMUL_TUNED_DIR=tables.name, SCALEMUL_DISABLE_PLUGINS="*")
    for name in ("SCALEMUL_KERNEL", "SCALEMUL_CAPTURE"):
        os.environ.pop(name, None)
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seed():
    # Without a GPU, manual_seed would format the whole stack for each backend, to seed it later.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def scratch_registry(monkeypatch):
    """Undoes whatever the test registers, and any load failure that it causes."""
    from scalemul._selection import registry

    state = dataclasses.replace(registry._state, load_failures={})
    state.kernels = dict(state.kernels)
    monkeypatch.setattr(registry, "_state", state)
    registry.forget_choices()
    yield
    registry.forget_choices()


@pytest.fixture
def preparing_device(device, scratch_registry):
    """A device on which preparing a weight pays. The CPU gets a kernel that makes it so."""
    import scalemul as sm
    from preparing import reading_kernel

    if device == "cpu":
        sm.register_kernel(reading_kernel())
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only sm_90 prepares")
    return device


@pytest.fixture
def tuned_folder(tmp_path, monkeypatch):
    """An empty folder for tuned tables, which selection reads afresh."""
    from scalemul._selection import tuned_table

    monkeypatch.setenv("SCALEMUL_TUNED_DIR", str(tmp_path / "tuned"))
    (tmp_path / "tuned").mkdir()
    tuned_table.forget_tables()
    yield tmp_path / "tuned"
    tuned_table.forget_tables()
