import gc
import os
import sys

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests' own processes inherit it
os.environ["STOKER_RECORD_DIFF"] = "0"  # No test may depend on this checkout's own changes.

import pytest
import torch
from gpu_tests import GpuTestsOnly
from stand_in import backend, plugin

try:
    from hypothesis import settings
    from hypothesis.internal.conjecture import providers
except ImportError:  # `make test-gpu` may run in an environment that has little more than torch.
    pass
else:
    settings.register_profile(
        "quick", derandomize=True, max_examples=30, deadline=None, database=None
    )
    settings.load_profile("quick")
    # It would parse the whole project for constants, which takes each worker half a minute.
    providers.is_local_module_file = lambda _: False


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "stand-in", "cuda"],
        default="cpu",
        help="what device='auto' means; with cuda, only the tests marked gpu run",
    )


def pytest_configure(config):
    if config.getoption("device") == "cuda":
        if not torch.cuda.is_available():
            raise pytest.UsageError(f"torch {torch.__version__} sees no CUDA device.")
        config.pluginmanager.register(GpuTestsOnly(), "gpu tests only")
        return
    # Other tests hold CPU tensors, so "auto" must find no GPU, here or in their own processes.
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    if sys.platform == "darwin":
        os.environ.setdefault("LOCAL_RANK", "0")  # A rank never takes MPS.
    if config.getoption("device") == "stand-in":
        if not backend.COMPILER:
            raise pytest.UsageError("The stand-in accelerator needs a C++ compiler.")
        config.pluginmanager.register(plugin.OnStandIn(config), "stand-in")
    else:
        # The first backward pass starts a thread for each device, and then no fork can run one.
        # A CUDA build makes up a device once it has traced a graph, so that pass comes first.
        torch.ones((), requires_grad=True).backward()


def pytest_collection_modifyitems(config, items):
    device = config.getoption("device")
    if device == "cuda":
        return
    for item in items:
        stands_in = device == "stand-in" and "accelerator" in getattr(item, "fixturenames", ())
        if item.get_closest_marker("gpu") and not stands_in:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device: make test-gpu"))


def pytest_collectstart():
    gc.disable()  # Imports make many objects and little garbage.


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise go through all the imported libraries.
    gc.set_threshold(20_000)  # With the usual 700, collecting takes a twentieth of the time.
    gc.enable()


def pytest_runtest_setup():
    gc.collect(1)  # The last test's garbage may hold a loader's workers.


@pytest.fixture(scope="session", autouse=True)
def untimed_findings():
    import untimed  # It imports Stoker, which must come after the choice of the device.

    untimed.never_find_data_starved()


@pytest.fixture
def accelerator(request):
    """The GPU, or the stand-in for one."""
    if request.config.getoption("device") == "cuda":
        # Without these, two equal runs differ, and a convolution is only as exact as TF32.
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            yield torch.device("cuda", 0)
    else:
        yield request.getfixturevalue("stand_in").device


@pytest.fixture
def stand_in(request):
    if not (active := request.config.pluginmanager.get_plugin("stand-in")):
        pytest.skip("runs on the stand-in accelerator, in a process of its own")
    active.be_strict(True)
    yield active.stand_in
    active.be_strict(False)
