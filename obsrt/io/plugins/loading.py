"""Finds and loads plugins. A broken one is named and skipped."""

import os
import sys
import threading
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NamedTuple

from obsrt.base.faults import pass_on
from obsrt.base.messages import say
from obsrt.base.settings import Settings
from obsrt.base.text import printable
from obsrt.io.plugins import code
from obsrt.io.plugins.registry import API_VERSION, Registry
from obsrt.record.running import current_session, current_settings

GROUP = "obsrt.plugins"


class Plugin(NamedTuple):
    """What a plugin added. If it was skipped, `error` says why."""

    name: str
    ops: tuple[str, ...] = ()
    optimizers: tuple[str, ...] = ()
    schemes: tuple[str, ...] = ()
    error: str | None = None


_lock = threading.RLock()
_loaded: dict[str, Plugin] = {}
_entry_points: list[EntryPoint] | None = None


def load_plugin(plugin: str | os.PathLike[str]) -> Plugin:
    """A Python file, a package's directory or a module's name; or an op library's `.so`."""
    name = _absolute(plugin)
    if code.is_shared_library(name):
        return load_op_library(name)
    return _once(name, lambda: _register(name, code.import_code(name)), again_if_broken=True)


def load_op_library(library: str | os.PathLike[str]) -> Plugin:
    """A shared library, a Python file or a module's name that defines ops with `torch.library`."""
    name = _absolute(library)
    return _once(name, lambda: Plugin(name, _ops_added_by(name)), again_if_broken=True)


def loaded_plugins() -> list[Plugin]:
    """Every plugin, the skipped ones too. This loads those that are installed or configured."""
    load_installed()
    return list(_loaded.values())


def any_installed() -> bool:
    """Whether there is something to load, without loading it."""
    return bool(entry_points(group=GROUP))


def load_installed(settings: Settings | None = None) -> None:
    """Called at first need, so that a program which is only watched never runs a plugin."""
    global _entry_points
    with _lock:
        is_first = _entry_points is None
        if _entry_points is None:
            _entry_points = sorted(entry_points(group=GROUP), key=lambda each: each.name)
            for entry in _entry_points:
                _once(entry.name, lambda entry=entry: _register(entry.name, entry.load()))  # type: ignore[misc]
        # With no session the settings are read from their sources, which is too slow for each op.
        if settings or is_first or current_session():
            for name in (settings or current_settings()).plugins:
                if name not in _loaded:
                    load_plugin(name)


def _absolute(name: str | os.PathLike[str]) -> str:
    return os.path.abspath(name) if os.path.exists(name) else os.fspath(name)


def _once(name: str, load: Callable[[], Plugin], again_if_broken: bool = False) -> Plugin:
    with _lock:
        if name in _loaded and not (again_if_broken and _loaded[name].error):
            return _loaded[name]
        _loaded[name] = Plugin(name)  # it may use obsrt while it loads
        try:
            _loaded[name] = load()
        except (Exception, SystemExit) as error:
            _loaded[name] = Plugin(name, error=f"{type(error).__name__}: {error}")
            pass_on(error)
            say(printable(f"warning: skipping the plugin {name}: {_loaded[name].error}"))
        return _loaded[name]


def _register(name: str, module: Any) -> Plugin:
    version = getattr(module, "OBSRT_PLUGIN_API", None)
    if version != API_VERSION:
        raise ValueError(
            f"its OBSRT_PLUGIN_API is {version!r}, and this obsrt takes version {API_VERSION}"
        )
    registry = Registry(name)
    module.register(registry)
    ops = [op for library in registry.op_libraries for op in _ops_added_by(library)]
    registry.commit()
    return Plugin(name, tuple(ops), tuple(registry.optimizers), tuple(registry.filesystems))


def _ops_added_by(library: str) -> tuple[str, ...]:
    import torch

    before, modules = set(torch._C._dispatch_get_all_op_names()), set(sys.modules)
    (code.load_shared_library if code.is_shared_library(library) else code.import_code)(library)
    added = set(torch._C._dispatch_get_all_op_names()) - before
    # The parts of PyTorch that the library imports define ops too.
    files = (str(getattr(sys.modules[name], "__file__", "")) for name in set(sys.modules) - modules)
    theirs = [file for file in files if file.startswith(torch.__path__[0] + os.sep)]
    own = (op for op in added if not any(file in _defined_at(op) for file in theirs))
    return tuple(sorted({op.partition(".")[0] for op in own}))


def _defined_at(op: str) -> str:
    import torch

    lines = str(torch._C._dispatch_dump(op)).splitlines()
    return next((line for line in lines if line.startswith("debug:")), "")
