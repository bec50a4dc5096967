"""What a finding holds."""

from typing import Any, NamedTuple

from obsrt.record import sites
from obsrt.record.keys import Site
from obsrt.record.statements import statement


class Finding(NamedTuple):
    """The figures are for each step, or for the whole run if it had no steps."""

    kind: str
    title: str
    site: Site  # UNKNOWN_SITE, if no line stands out
    detail: str
    advice: str
    seconds: float
    wait_seconds: float = 0.0
    cause: str = ""  # of a sync
    inner: Site | None = None  # torch's own line, if that is the explanation
    can_change: bool = True  # or else only a library's authors can
    ranks: tuple[str, ...] = ()  # that have it

    def as_json(self) -> dict[str, Any]:
        return {
            **self._asdict(),
            **_place(self.site),
            "caller": self.site.caller and _place(self.site.caller),
            "inner": self.inner and _place(self.inner),
            "ranks": list(self.ranks),
        }


def _place(site: Site) -> dict[str, Any]:
    place = {**sites.as_json(site), "statement": statement(site)}
    del place["caller"]
    return place
