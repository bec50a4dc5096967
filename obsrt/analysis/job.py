"""Which program a recording is of, where it ran, and how it ended."""

from collections import defaultdict

from obsrt.analysis.results import Exit, Job, JobEnding, JobHost
from obsrt.record.rank_lists import in_order
from obsrt.record.recording import Host, How, Recording


def job(recording: Recording) -> Job:
    hosts, build = recording.hosts, recording.snapshot.build
    first = hosts[0]
    return Job(
        " and ".join(dict.fromkeys(each.program for each in hosts)),
        sorted(map(_host, hosts), key=lambda each: [int(rank) for rank in each.ranks]),
        dict(first.labels),
        first.job_id or None,
        {"obsrt": build.version, "torch": build.torch, "python": first.machine.python},
        first.started,
        max(each.restarts for each in hosts),
        _ending(recording),
    )


def _host(host: Host) -> JobHost:
    keys = (
        key for part in host.parts.values() for table, key in part.rows if table == "device_uses"
    )
    machine, gpus = host.machine, sorted({key.model for key in keys} - {""})
    return JobHost(machine.name, host.pid, host.ranks, machine.cpu, machine.cores, gpus)


def _ending(recording: Recording) -> JobEnding | None:
    endings = [each for host in recording.hosts for each in host.endings]
    # A launcher fails because a rank has, and other ranks because the first has.
    endings.sort(key=lambda x: (not x.is_failure, not x.rank, x.how != "raised", x.at))
    alike: dict[tuple[How, str, str], set[str]] = defaultdict(set)
    for each in endings:
        alike[each.how, each.error, each.message].add(each.rank)
    if not endings and recording.ended is None:
        return None
    exits = [Exit(*how, in_order(ranks)) for how, ranks in alike.items()]
    return JobEnding(recording.ended, any(each.is_failure for each in endings), exits)
