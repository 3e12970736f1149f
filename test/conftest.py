"""Fixtures and options that the whole suite shares."""

import sys

import pytest
import torch

DEVICES = ("cpu", "cuda")
SETTINGS_FOR_TESTS = ("one_pass_min_bytes", "every_log_softmax", "narrow_min_classes")


def pytest_addoption(parser):
    parser.addoption(
        "--draws", type=int, default=2000, help="problems that the differential test draws"
    )
    parser.addoption(
        "--programs", type=int, default=2000, help="programs that the differential test draws"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "large: needs over 10 GiB of GPU memory")
    config.addinivalue_line("markers", "xdist_group: runs in the same process as its namesakes")


def pytest_itemcollected(item):
    # So that `-k cuda` selects every GPU test, whether or not it has the device in its id.
    if "cuda" in item.fixturenames:
        item.extra_keyword_matches.add("cuda")
    if item.get_closest_marker("large"):  # two at once might not fit the GPU
        item.add_marker(pytest.mark.xdist_group("large"))


def pytest_collection_modifyitems(items):
    def is_possible(parameters):
        is_16_bit = getattr(parameters.get("dtype"), "itemsize", 2) == 2
        is_narrow = parameters.get("each_back_end") == "narrow"
        return not is_narrow or (is_16_bit and parameters.get("device") != "cpu")

    items[:] = [i for i in items if not hasattr(i, "callspec") or is_possible(i.callspec.params)]


def pytest_runtest_teardown(item):
    if item.get_closest_marker("large") and torch.cuda.is_available():
        torch.cuda.empty_cache()  # Other processes share the GPU.


@pytest.fixture
def cuda():
    """The device of a test that has no meaning on a CPU."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return "cuda"


@pytest.fixture(params=DEVICES)
def device(request):
    """Runs the test on "cpu" and on "cuda"."""
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.fixture(params=["general", "narrow"])
def each_back_end(request, general_head):
    """Runs a test of small heads again on the kernels for narrow ones, where those exist."""
    if request.param == "narrow":
        torch.ops.flashloss._set_setting("narrow_min_classes", 0)


@pytest.fixture
def general_head(isolated_state):
    """Keeps a narrow head with many classes on the path that the test is about."""
    torch.ops.flashloss._set_setting("narrow_min_classes", 2**62)


@pytest.fixture
def override(device):
    """Turns the override on for `device`, with its counters at zero."""
    import flashloss

    flashloss.enable(device)
    flashloss.reset_stats()


@pytest.fixture
def every_log_softmax():
    """Makes the override serve log_softmax even where stock is as fast."""
    torch.ops.flashloss._set_setting("every_log_softmax", 1)


@pytest.fixture(autouse=True)
def isolated_state():
    """Seeds torch, and undoes what a test did to the process-wide switches."""
    torch.manual_seed(0)
    # The tests of the build tools run without the library.
    if "flashloss" not in sys.modules:
        yield
        return
    from flashloss._fusion.eager.held_weight import HeldWeight
    from flashloss._runtime.settings import read_setting, settings, write_setting

    ops = torch.ops.flashloss
    switches = {device: ops._is_enabled(device) for device in DEVICES}
    earlier = settings() | {name: read_setting(name) for name in SETTINGS_FOR_TESTS}
    yield
    HeldWeight.has_met_dynamo = False
    for device, enabled in switches.items():
        if ops._is_enabled(device) != enabled:
            ops._set_enabled(device, enabled)
    for name, value in earlier.items():
        write_setting(name, value)
