"""Findings about functions that torch.compile builds again and again."""

import re
from collections import defaultdict
from collections.abc import Iterator

from obsrt.analysis.finding import Finding
from obsrt.analysis.run import Run, counted, is_set_up, total
from obsrt.record.keys import RecompileKey, Site

LEAST_RECOMPILES = 4
"""A healthy function may get a graph for a second shape, for evaluation, and for both."""

_BY_GUARD = {
    r"size mismatch|\.size\(\)|stride mismatch": "Its inputs' shapes vary. Pass dynamic=True to "
    "torch.compile, or pad them to a few fixed sizes.",
    r"^len\(": "A list's length varies. Pass one tensor in its place.",
    r"\] == -?\d|\w == -?\d|___as_tensor|\.item\(\) ==": "A Python number that changes is "
    "compiled in as a constant. Make it a tensor and update that in place, as in "
    "lr=torch.tensor(0.01), with the optimizer's foreach left unset.",
    r"___check_(obj|type)_id|__code__": "It meets a new object each time. Make that object once, "
    "or compile the module and not each of its copies.",
}
_OTHERWISE = (
    "Keep what the guard tests the same from call to call, or out of the compiled function."
)


def recompile_findings(run: Run) -> Iterator[Finding]:
    rows = run.snapshot.recompiles
    functions: dict[Site | None, list[RecompileKey]] = defaultdict(list)
    for key in rows:
        functions[key.code].append(key)
    for code, keys in functions.items():
        built = total(rows[key] for key in keys if not key.gave_up)
        gave_up = any(key.gave_up for key in keys)
        is_often = built.calls >= LEAST_RECOMPILES and not is_set_up(built, run.steps)
        if code is None or not (gave_up or is_often):
            continue
        last = max(reversed(keys), key=lambda key: (key.gave_up, rows[key].last_step))
        detail = f"{code.function} ({code.label}) was compiled {counted(built.calls, 'more time')}"
        if gave_up:
            detail += ", reached the limit, and now runs eagerly where no graph fits"
        advice = next(
            (x for like, x in _BY_GUARD.items() if re.search(like, last.guard)), _OTHERWISE
        )
        yield Finding(
            "recompile",
            "A function is compiled again and again",
            last.site,
            detail,
            f"The guard that failed last: {last.guard}. {advice}",
            run.each(built.seconds),
        )
