"""Recordings of known times, which no real run would give."""

import bisect

from obsrt.analysis.report import analyse
from obsrt.base.settings import MAX_BUCKETS
from obsrt.record import keys as k
from obsrt.record.history import History, Steps
from obsrt.record.quotes import File, Quote, Quotes
from obsrt.record.recording import Host, Machine, Part, Recording
from obsrt.record.sites import Owner
from obsrt.views.modelling import model_of
from obsrt.views.terminal import summary

BOUNDS, MIB, STARTED = (0.001, 0.1, 1.0), 2**20, 1_700_000_000.0
MARKUP = "</script></pre><!--<script>alert(1)</script><img src=x>"
LONG = "model.language_model.encoder.layers.11.self_attention.query_key_value_projection"
ADD = k.OpKey("aten::add", "cpu")
TORCH = "/site-packages/torch/_tensor.py"

# For each phase and activity: its milliseconds in a usual step, and its line of train.py.
WORK = {
    ("data", "loader"): (10, 2),
    ("forward", "ops"): (25, 3),
    ("backward", "ops"): (50, 4),
    ("other", "python"): (15, 5),
}
SOURCE = ["def train():", "batch = next(loader)", "loss = model(batch)", "loss.backward()"]
SOURCE += ["log()", "time.sleep(pause)", f"loss.item()  # {MARKUP}", "dist.all_reduce(x)"]
PAUSE, ITEM, REDUCE = (k.Site("/work/train.py", line, "train") for line in (6, 7, 8))


def ns(seconds):
    return round(seconds * 1e9)


def calls(count, seconds):
    """That took so long each."""
    row = [ns(count * seconds), *[0] * MAX_BUCKETS]
    row[1 + bisect.bisect_left(BOUNDS, seconds)] = count
    return row


def tally(steps, seconds=0.0, amount=0):
    """Once in each step."""
    return [ns(steps * seconds), steps, steps * amount, steps, steps - 1, 0, 0, steps - 1, 2**62]


def part(steps=100, pause=lambda step: 0, wait=0, more=(), name="forward", began=STARTED):
    """Steps of 100 ms, with a `pause` at one line and a `wait` for other ranks, in seconds."""
    in_step, history, rows = steps > 0, History(), {}

    def add(key, row):
        rows[key] = [a + b for a, b in zip(rows.get(key, [0] * len(row)), row, strict=True)]

    for step in range(1, max(steps, 1) + 1):
        work = [(*key, ms / 1000, line) for key, (ms, line) in WORK.items()]
        work += [("other", "python", pause(step), 6), ("other", "collectives", wait, 8)]
        times = dict.fromkeys(((x, y) for x in k.PHASES for y in k.ACTIVITIES), 0.0)
        for phase, activity, seconds, line in filter(lambda each: each[2], work):
            times[phase, activity] += seconds
            add(("times", k.TimeKey(phase, activity, in_step)), [ns(seconds), 1])
            frames = [k.FrameKey(f"{line}", "", PAUSE.file, line, "train", phase, in_step)]
            if phase in ("forward", "backward"):
                function = name if phase == "forward" else phase
                frames.append(k.FrameKey(phase, f"{line}", TORCH, line, function, phase, in_step))
                add(("modules", k.ModuleKey(LONG, name, phase, in_step)), [ns(seconds), 1])
            for frame in frames:
                own = seconds * (frame is frames[-1])
                counters = [ns(seconds), ns(own), ns(own) * (activity == "python"), 0]
                add(("frames", frame), [*counters, round(own * 1000 * step), 1])
        if in_step:
            whole, memory = sum(times.values()), (0, 0, 200 * MIB, 300 * MIB)
            head = 1, step, began + step, whole, 1, whole, 1000, 0.0, 0, 0, 0.0, 0, 0.0
            history.add(Steps(*head, tuple(times.values()), memory))
            add(("steps", ()), calls(1, whole))
            add(("steps_ended", ()), [1])
    rows["ops", ADD] = calls(1000 * max(steps, 1), 1e-5)
    rows["device_uses", k.DeviceUseKey("cuda:0", ITEM, "", 1024 * MIB, "H100")] = tally(1)
    rows["memory", k.MemoryKey("cuda:0", "allocated")] = [250 * MIB]
    if wait:
        rows["collective_wait", ()] = [ns(wait * steps), steps]
    return Part(rows | dict(more), "run", history.entries(), history.slow_steps)


def host(parts=None, name="h1", probe="native", **more):
    lines = {number: Quote(text) for number, text in enumerate(SOURCE, 1)}
    files = {PAUSE.file: File(PAUSE.file, Owner.USER, lines), TORCH: File(TORCH, Owner.TORCH)}
    fields = {
        "machine": Machine(name, "Xeon", 8, "3.11.2"),
        "pid": 1,
        "program": "train.py",
        "started": STARTED,
        "build": k.Build("1", "2", probe),
        "buckets": BOUNDS,
        "step_buckets": BOUNDS,
        "seconds": 160.0,
        "quotes": Quotes(files),
        "parts": {"": part()} if parts is None else parts,
    }
    return Recording((Host(**fields | more),))


def alone(**options):
    return host({"": part(**options)})


def text_of(recording):
    """With its sentences unwrapped."""
    return summary(model_of(analyse(recording)), findings=None).replace("\n    ", " ")
