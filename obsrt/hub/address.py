"""Which hub a process belongs to."""

import os
from typing import NamedTuple

from obsrt.settings import Settings

_SAME_FOR_A_HOSTS_RANKS = (
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "MASTER_ADDR",
    "MASTER_PORT",
    "GROUP_RANK",
)


class Role(NamedTuple):
    hub: str | None = None  # its address, under `obsrt run`
    is_child: bool = False


def new_address() -> str:
    return f"obsrt-{os.urandom(12).hex()}"


def siblings() -> int:
    """How many ranks a launcher has started on this host, if this process is one of them."""
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(count) if count.isdecimal() and "RANK" in os.environ else 0


def job_address(settings: Settings) -> str:
    """The ranks of `torchrun -m obsrt run` arrive at the same one."""
    if not siblings():
        return new_address()
    import hashlib

    facts = (os.geteuid(), settings, *map(os.environ.get, _SAME_FOR_A_HOSTS_RANKS))
    return f"obsrt-{hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]}"
