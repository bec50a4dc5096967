"""Compares obsrt's counts on a simulated GPU with a recording."""

import contextlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from observing import Seen
from samples import Prepare, samples_of

import obsrt
from obsrt.agent.events.transfers import SYNCING_OPS
from obsrt.base.cuda_kernels import KERNELS, kernels_of

# These wait once and copy nothing. The others count as one sync, whatever goes on inside them.
_EXACT = ("aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select")
_AT_LEAST_ONCE = {op.partition(".")[0] for op in SYNCING_OPS if not op.startswith(_EXACT)}


class Counted(NamedTuple):
    syncs: int
    uploads: int
    downloads: int
    is_exact: bool = True


def count(run: Callable[[], object], probe: str = "native") -> Counted:
    with obsrt.start(port=None, probe=probe, anatomy="off") as session:
        run()
    found = session.snapshot()
    return Counted(
        sum(row.calls for row in found.syncs.values()),
        sum(row.calls for key, row in found.copies.items() if key.src == "cpu"),
        sum(row.calls for key, row in found.copies.items() if key.dst == "cpu"),
        not any(key.kernel in _AT_LEAST_ONCE for key in found.origins),
    )


def agrees(counted: Counted, seen: Seen) -> bool:
    real = max(seen.warnings, seen.waits), seen.uploads, seen.downloads
    if counted.is_exact:
        return counted[:3] == real
    return all(ours <= theirs for ours, theirs in zip(counted[:3], real, strict=True))


def _changed_since(version: str) -> set[str]:
    """The names of the ops whose kernels differ between that torch and this one."""
    then, now = list(kernels_of(version)), list(kernels_of())
    changed = (each for each in KERNELS if (each in then) != (each in now))
    return {name.partition(".")[0] for each in changed for name in each.overloads.split()}


def compare(
    recording: dict[str, Any], names: Iterable[str], device: str
) -> dict[tuple[str, str], str | None]:
    """How each sample differs, or None. It leaves out what is not recorded or not simulated."""
    verdicts, changed = {}, _changed_since(recording["torch"])
    for name in names:
        if name not in recording["counts"] or any(op in name for op in changed):
            continue
        for key, prepare in samples_of(name).items():
            if key not in recording["counts"][name]:
                continue
            row = zip(recording["columns"], recording["counts"][name][key], strict=False)
            seen = Seen(**dict(row))
            with contextlib.suppress(NotImplementedError):
                verdicts[name, key] = _verdict(prepare, device, seen)
    return verdicts


def _verdict(prepare: Prepare, device: str, seen: Seen) -> str | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            counted = count(prepare(device))
    except NotImplementedError:
        raise
    except Exception as error:
        return f"{error!r}, but {seen}"
    return None if agrees(counted, seen) else f"{counted}, but {seen}"
