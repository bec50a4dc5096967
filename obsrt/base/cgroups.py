"""Finds the control groups that limit a process."""

from collections.abc import Iterator
from pathlib import Path


def cgroups(pid: int, controller: str, root: Path) -> Iterator[tuple[int, Path]]:
    """The version and directory of its own and those above it. Not all of these need exist.

    A container sees only the last of their names.
    """
    for line in (root / f"proc/{pid}/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            version, directory = (1, controller) if controllers else (2, "")
            own = Path(name.lstrip("/"))
            for each in (own, *own.parents):
                yield version, root / "sys/fs/cgroup" / directory / each
