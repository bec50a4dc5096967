"""PromQL for the panels, built from the catalogue and filtered by the dashboard's variables."""

from obsrt.metrics.catalogue import BUILD_INFO, OP_DURATION, POOLED_OP_DURATION, Metric

TARGET = 'job=~"$job", instance=~"$instance"'

ALIVE = f"count({BUILD_INFO.name}{{{TARGET}}})"
"""Has a value only while some selected program answers its scrapes."""


def series(
    metric: Metric, suffix: str = "", *, over: str = "{}", where: str = "", filtered: bool = True
) -> str:
    """The selected series, each put through the template `over`."""
    matchers = [TARGET, where] if where else [TARGET]
    filters = [label for label in ("device", "op") if filtered and label in metric.labels]
    matchers += [f'{label}=~"${label}"' for label in filters]
    # A transfer concerns the devices at both of its ends.
    ends = [[f'{end}=~"$device"'] for end in ("src", "dst") if end in metric.labels] or [[]]
    return " or ".join(
        over.format(f"{metric.name}{suffix}{{{', '.join(matchers + end)}}}") for end in ends
    )


def _sum(expression: str, by: str) -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


def rate(metric: Metric, suffix: str = "", by: str = "") -> str:
    over = "rate({}[$__rate_interval])"
    if metric is not OP_DURATION or by not in ("", "le"):
        return _sum(series(metric, suffix, over=over), by)
    # A fleet has millions of op series, so they are read only once a filter is set. All is `.*`,
    # which alone matches a label that a series lacks.
    pooled = series(POOLED_OP_DURATION, suffix, over=over, where='device=~"$device", op=~"$op"')
    chosen = (series(metric, suffix, over=over, where=f'absent!~"${x}"') for x in ("device", "op"))
    return _sum(" or ".join([pooled, *chosen]), by)


def total(metric: Metric, suffix: str = "", by: str = "") -> str:
    """The count since the program started, which unlike `increase` includes a series' first jump.

    It stays for the whole time range, so the line that ended a run can still be found.
    """
    return _sum(series(metric, suffix, over="last_over_time({}[$__range])"), by)


def ratio(numerator: str, denominator: str) -> str:
    return f"{numerator} / ({denominator} > 0)"


def mean(metric: Metric, by: str = "") -> str:
    return ratio(rate(metric, "_sum", by), rate(metric, "_count", by))


def quantile(share: float, metric: Metric, by: str = "") -> str:
    # The comparison drops the NaN of a window with no events.
    buckets = rate(metric, "_bucket", f"le, {by}" if by else "le")
    return f"histogram_quantile({share}, {buckets}) >= 0"


def top(expression: str, count: int = 10) -> str:
    return f"topk({count}, {expression})"


def while_alive(expression: str) -> str:
    """A rate outlives its target by one window, as a zero or a sagging line. This does not."""
    return f"({expression}) and on() {ALIVE}"


def or_none(expression: str, label: str = "") -> str:
    """Zero, named `none`, when a living program has no such series."""
    zero = f"0 * {ALIVE}"
    if label:
        zero = f'label_replace({zero}, "{label}", "none", "", "")'
    return f"({expression}) or on() {zero}"


def or_zero(expression: str, label: str = "") -> str:
    return or_none(while_alive(expression), label)
