"""What every test needs. It imports no plug-in, since a GPU machine may have pytest alone."""

import functools
import gc
import os
import signal

import pytest

# Settings from the shell would send the tests' workers into somebody's real job.
for name in [name for name in os.environ if name.startswith("ELASTIC_COMM_")]:
    del os.environ[name]

# NumPy's threads spin for a while after each import and each product.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Imports and the plan checker make millions of objects, and little garbage in cycles.
gc.set_threshold(20_000)

# A shell's background job ignores Ctrl-C, and so would the workers that tests interrupt.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser, pluginmanager):
    # pyproject.toml has settings for these plug-ins, which pytest would otherwise warn about.
    for setting in ("asyncio_mode", "asyncio_default_fixture_loop_scope", "timeout"):
        plugin = setting.partition("_")[0]
        if not pluginmanager.has_plugin(plugin):
            parser.addini(setting, f"unused without pytest-{plugin}")


def pytest_configure(config):
    for plugin in ("asyncio", "timeout"):
        if not config.pluginmanager.has_plugin(plugin):
            config.addinivalue_line("markers", f"{plugin}: unused without pytest-{plugin}")


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk all of PyTorch.


@functools.cache
def _why_no_gpu():
    from elastic_comm.core.gpu_probe import require_gpu
    from elastic_comm.errors import ConfigError

    try:
        require_gpu()
    except ConfigError as error:
        return str(error)
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := _why_no_gpu()):
        if os.environ.get("REQUIRE_GPU") == "1":
            pytest.fail(reason, pytrace=False)
        pytest.skip(f"{reason}; run `make test-gpu` on a machine with an NVIDIA GPU")
