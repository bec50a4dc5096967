"""A session ties a probe, the placer and the endpoint together, from `start` to `stop`."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from obsrt import files
from obsrt.config import load_settings
from obsrt.devices import sim
from obsrt.devices.memory import read_memory
from obsrt.errors import ObsrtError
from obsrt.installed import AfterImport, find_torch
from obsrt.ledger import Ledger
from obsrt.live import page
from obsrt.messages import harmless, say
from obsrt.metrics.endpoint import Endpoint, Route
from obsrt.probe.build import SIMULATOR, ensure_built
from obsrt.probe.choose import native_library
from obsrt.probe.steps import StepTimer
from obsrt.report import document
from obsrt.report.summary import summary
from obsrt.settings import Settings
from obsrt.snapshot import Build, Snapshot
from obsrt.text import scheme_of
from obsrt.version import __version__

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from obsrt.placement.placer import Placer
    from obsrt.probe.base import Probe

_lock = threading.RLock()
_current: Session | None = None
nobodys_ledger = Ledger(Settings.buckets, Settings.step_buckets)


class Session:
    """obsrt at work in this process. `obsrt.start` makes one."""

    def __init__(self, settings: Settings, registry: CollectorRegistry | None = None) -> None:
        global _current
        self.settings = settings
        self._ledger = Ledger(settings.buckets, settings.step_buckets)
        self._steps = StepTimer(self._ledger)
        self._probe: Probe | None = None
        self._endpoint: Endpoint | None = None
        self._final: Snapshot | None = None
        self._pid = os.getpid()
        self._cleanup = contextlib.ExitStack()
        with _lock:
            if _current is not None:
                raise ObsrtError(
                    "obsrt is already running in this process. obsrt.current_session() returns "
                    "that session; stop it before you start another."
                )
            try:
                self._open(registry)
            except BaseException:
                self._cleanup.close()
                raise
            _current = self

    @property
    def port(self) -> int | None:
        """The endpoint's port, or None if there is no endpoint."""
        return self._endpoint.port if self._endpoint else None

    @property
    def url(self) -> str | None:
        """Where Prometheus scrapes this session, or None if there is no endpoint."""
        return f"{self._endpoint.url}/metrics" if self._endpoint else None

    @property
    def placer(self) -> Placer | None:
        return self._probe.services.placer if self._probe else None

    def snapshot(self) -> Snapshot:
        """The totals so far, or the final ones after `stop()`."""
        if self._final is not None:
            return self._final
        probe, ledger = self._probe, self._ledger
        ops, op_errors = probe.read() if probe else ({}, {})
        if probe:
            probe.services.device_timer.read_finished()
        kind = probe.kind if probe else "native" if self._library else "python"
        tables = ledger.tables()
        return Snapshot(
            build=Build(__version__, self._torch_version, kind),
            seconds=time.monotonic() - self._started,
            steps=ledger.steps.read(),
            steps_ended=ledger.steps_ended,
            queue_depth=ledger.queue_depth,
            queue_waits=waits if (waits := ledger.queue_waits.read()).count else None,
            ops={**tables.pop("regions"), **ops},
            op_errors=op_errors,
            memory=read_memory(accelerators=probe is not None),
            **tables,
        )

    def scrape(self) -> str:
        """The snapshot in Prometheus's text format."""
        # Not imported sooner: prometheus_client reads its variables on import, and the program
        # may be about to set them.
        from obsrt.metrics.collector import render

        return render(self.snapshot()).decode()

    def stop(self) -> None:
        """Stop watching, free the port and write the files. A second call does nothing."""
        global _current
        with _lock:
            if _current is not self:
                return
            _current = None
            self._cleanup.close()
            self._final = self.snapshot()
        if os.getpid() == self._pid:  # a forked child has only a stale copy of the counts
            self._write_files()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _open(self, registry: CollectorRegistry | None) -> None:
        """Everything that can fail comes before the program's first op."""
        settings, cleanup = self.settings, self._cleanup
        self._torch_version = find_torch().version
        for name, path in (("metrics_file", settings.metrics_file), ("report", settings.report)):
            if path and scheme_of(path):
                from obsrt.io.filesystems import check_scheme

                check_scheme(name, path, settings.plugins)
            elif path:
                files.check_writable(name, path)
        if settings.port is not None:
            self._endpoint = Endpoint(settings.host, settings.port, self._routes())
            cleanup.callback(self._endpoint.close)
        if settings.simulate_gpus:
            self._simulator = ensure_built(SIMULATOR, settings.cache_dir)
        self._library = native_library(settings)
        self._started = time.monotonic()

        cleanup.callback(AfterImport("torch", self._attach).cancel)
        if registry is not None:
            from obsrt.metrics.collector import SnapshotCollector

            collector = SnapshotCollector(self.snapshot)
            registry.register(collector)
            cleanup.callback(registry.unregister, collector)
        if self._endpoint:
            self._endpoint.serve()
            say(f"metrics at {self.url}, live page at {self._endpoint.url}/")
        atexit.register(self._at_exit)
        cleanup.callback(atexit.unregister, self._at_exit)

    def _routes(self) -> dict[str, Route]:
        text_format = "text/plain; version=0.0.4; charset=utf-8"
        metrics = Route(text_format, lambda local: self.scrape().encode())
        return {"/metrics": metrics, **page.routes(self.snapshot)}

    def _attach(self) -> None:
        """Runs when torch has been imported."""
        if self.settings.simulate_gpus:
            sim.enable(self._simulator, self.settings.simulate_gpus, self.settings.simulate_memory)
        try:
            self._watch()
        except ObsrtError:
            raise
        except Exception as error:
            say(f"cannot watch torch {self._torch_version}; the program runs unwatched: {error!r}")

    def _watch(self) -> None:
        from obsrt.probe.watch import watch

        self._probe = watch(self.settings, self._library, self._ledger, self._cleanup)
        self._steps.watch_optimizers()
        self._cleanup.callback(self._steps.stop)

    def _write_files(self) -> None:
        for path, content in (
            (self.settings.metrics_file, self.scrape),
            (self.settings.report, lambda: document.dumps(self.snapshot())),
        ):
            try:
                if path and scheme_of(path):
                    from obsrt.plugins.loading import load_installed

                    load_installed(self.settings)
                if path:
                    files.write_atomically(path, content().encode())
            except OSError as error:
                say(f"could not write {path}: {files.reason(error)}")

    @harmless
    def _at_exit(self) -> None:
        self.stop()
        if self.settings.summary and os.getpid() == self._pid:
            say(summary(document.build(self.snapshot())))


def start(
    *,
    config: str | os.PathLike[str] | None = None,
    registry: CollectorRegistry | None = None,
    **settings: Any,
) -> Session:
    """Start watching every thread of this process.

    Each setting in docs/settings.md is a keyword, such as `port=9494` or `policy="warn"`.
    Keywords beat `OBSRT_*` variables, which beat the YAML file `config`. With `registry`, the
    metrics join that `prometheus_client` registry, and there is an endpoint only if `port` is
    passed too.
    """
    if registry is not None:
        settings.setdefault("port", None)
    return Session(load_settings(settings, config), registry)


def current_session() -> Session | None:
    """The running session, such as the one that `obsrt run` started."""
    return _current


def current_ledger() -> Ledger:
    """The session's ledger. With no session, one that counts for nobody."""
    session = _current
    return session._ledger if session else nobodys_ledger


def current_settings() -> Settings:
    """The session's settings. With no session, those of the variables and the YAML file."""
    session = _current
    return session.settings if session else load_settings({})


@contextlib.contextmanager
def step() -> Iterator[None]:
    """Time the block as one step, in a program with no optimizer. Also works as a decorator."""
    session = _current
    with session._steps.marked_step() if session else contextlib.nullcontext():
        yield
