"""Puts every part of the watching in place, once torch has been imported."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from obsrt.base.messages import say_once
from obsrt.base.patches import Patches
from obsrt.config.settings import Settings
from obsrt.events.device_time import DeviceTimer
from obsrt.events.phase_time import PhaseTimer
from obsrt.events.transfers import Transfers
from obsrt.hooks.backward import watch_backward
from obsrt.hooks.captures import watch_captures
from obsrt.hooks.collectives import Collectives
from obsrt.hooks.compiled import watching_compiled_code
from obsrt.hooks.garbage import watching_collections
from obsrt.hooks.gauges import Gauges
from obsrt.hooks.ranks import watch_ranks
from obsrt.hooks.threads import watch_all_threads
from obsrt.hooks.waits import LoaderWatch, watch_synchronize
from obsrt.hooks.witness import witnessing
from obsrt.hub.member import Member
from obsrt.placement.placer import Placer
from obsrt.probe.base import Probe, Services
from obsrt.probe.choose import start_probe
from obsrt.record.ledger import Ledger


class Watch(NamedTuple):
    probe: Probe
    gauges: Gauges
    collectives: Collectives


def watch(
    settings: Settings,
    library: Path | None,
    ledger: Ledger,
    member: Member,
    cleanup: contextlib.ExitStack,
) -> Watch:
    gauges = Gauges(ledger, keeps_fresh=member.has_hub)
    cleanup.callback(gauges.stop)
    loaders, patches = LoaderWatch(ledger), Patches()
    timer = DeviceTimer(ledger, settings.device_time_every, gauges.start)
    services = Services(
        ledger,
        Placer(ledger, settings.policy),
        Transfers(ledger, lambda: loaders.loading, gauges.start),
        timer,
        PhaseTimer(ledger, timer),
    )
    probe = start_probe(settings, library, services)
    cleanup.callback(probe.stop)
    if settings.check_numerics and probe.kind != "native":
        say_once("only the native probe can check numerics. To get it, see obsrt doctor.")
    cleanup.callback(patches.undo)
    if member.has_hub:
        cleanup.enter_context(witnessing(probe, ledger.arena))
    watch_all_threads(patches, cleanup)
    gauges.keep_peaks(patches, probe)
    loaders.watch(patches, probe)
    cleanup.enter_context(watching_collections(probe))
    watch_synchronize(patches, probe)
    watch_backward(patches, probe)
    watch_captures(patches, probe.note_capture)
    cleanup.enter_context(watching_compiled_code(probe))
    collectives = Collectives(ledger, timer, probe.marks.collective)
    cleanup.enter_context(collectives.watching())
    watch_ranks(patches, member.take_rank)
    gauges.readers += [
        timer.read_finished,
        services.phase_timer.read_finished,
        collectives.read_finished,
    ]
    return Watch(probe, gauges, collectives)
