"""The pytest plugin: the `obsrt_guard` marker and fixture, and simulated GPUs by a flag."""

from collections.abc import Callable, Generator
from typing import Any

import pytest

import obsrt


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("obsrt")
    group.addoption("--simulate-gpus", metavar="N", help="Run CUDA code on N simulated GPUs.")
    group.addoption("--simulate-memory", metavar="SIZE", help="Each one's memory, such as 16GiB.")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest, which may ask whether there is a GPU."""
    options = early_config.known_args_namespace
    if options.simulate_gpus is None:
        return
    import torch  # noqa: F401 (the devices are added once it is imported)

    chosen = {name: getattr(options, name) for name in ("simulate_gpus", "simulate_memory")}
    try:
        obsrt.start(port=None, **chosen).stop()  # the devices stay
    except obsrt.ObsrtError as error:
        raise pytest.UsageError(f"obsrt: {error}") from None


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "obsrt_guard(copies=0, syncs=0, warmup=0): fail if the test copies or syncs more"
    )


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    """Guards the test's body, and not its fixtures."""
    marker = item.get_closest_marker("obsrt_guard")
    if marker is not None:
        item.runtest = obsrt.guard(*marker.args, **marker.kwargs)(item.runtest)  # type: ignore[method-assign]
    yield
    if marker is not None:
        del item.runtest


@pytest.fixture
def obsrt_guard() -> Callable[..., Any]:
    """`obsrt.guard`, for guarding a part of a test."""
    return obsrt.guard
