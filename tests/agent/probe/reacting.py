"""Sets off each of obsrt's reactions, among threads, signals and subclasses.

All that it prints follows from its seed, however long each scene is held.
"""

import contextlib
import cProfile
import hashlib
import pstats
import random
import signal
import sys
import threading
import time

from scenes import held

pick, done, profiling = random.Random(int(sys.argv[1])), threading.Event(), threading.Event()


def rows():
    for number in range(50):
        time.sleep(0.0002)
        yield number


def after_the_end():
    pass


def read():
    """A tuple that is being built cannot be resized once anyone else refers to it."""
    with cProfile.Profile() as profile:
        profiling.set()
        while not done.is_set():
            tuple(rows())
        after_the_end()
    print("profiled:", "after_the_end" in {key[2] for key in pstats.Stats(profile).stats})


reader = threading.Thread(target=read, daemon=True)
reader.start()
profiling.wait(60)

import torch  # noqa: E402 (obsrt attaches here, while the other thread runs)

calls = []


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        calls.append("flatten")
        return ["inner"], None

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        calls.append(str(op))
        return cls(op(*(x.inner if isinstance(x, cls) else x for x in args), **kwargs or {}))


class Logged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        calls.append(getattr(function, "__name__", ""))
        return super().__torch_function__(function, types, args, kwargs)


class Model(torch.nn.Linear):
    def __getattr__(self, name):
        calls.append(name)
        return super().__getattr__(name)


class Alarm:
    """It counts the exceptions of its handler that never reached the program."""

    lost, has_rung = 0, False

    def __call__(self, number, frame):
        self.has_rung = True
        raise TimeoutError

    def interrupt(self, seconds, work):
        self.has_rung = False
        with contextlib.suppress(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            while not self.has_rung:
                work()
            time.sleep(0.001)
            self.lost += 1
        torch.set_grad_enabled(True)  # which torch's own code may have been cut short of


torch.manual_seed(pick.randrange(2**32))
signal.signal(signal.SIGALRM, alarm := Alarm())
model, batch, digest = Model(64, 64), torch.randn(32, 64), hashlib.sha256()
wrapped, logged = Wrapper(torch.randn(4)), torch.randn(4).as_subclass(Logged)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(range(8), generator=torch.Generator())
kept = []


def fail():
    try:
        torch.empty(2**55)
    except RuntimeError as error:
        return str(error)


def step(scene=lambda: None):
    """The order in which the views' nodes are made decides that of a sum, and so its bits."""
    base = model(batch)
    views = [base[:, :] for _ in range(5)]
    base.mul_(1.5)
    optimizer.step()
    scene()
    optimizer.zero_grad()
    pick.shuffle(views)
    sum((each * torch.randn(64)).sin().sum() for each in views).backward()
    results = next(model.parameters()).grad, (wrapped * 2).inner, logged.cos()
    for each in results:
        digest.update(each.numpy().tobytes())
    for work in (lambda: list(loader), lambda: torch.nn.Tanh()(batch)):
        alarm.interrupt(pick.uniform(0.0001, 0.002), work)


def stall():
    while held("stall"):
        time.sleep(0.1)


def trace():
    idle, results = torch.optim.SGD([torch.ones(1)]), set()
    while not results or held("trace"):
        results.add(batch.softmax(0).numpy().tobytes())
        idle.step()
    print("traced:", len(results))


def out_of_memory():
    print(fail())
    for _ in range(10):
        alarm.interrupt(pick.uniform(0.0001, 0.002), fail)


scenes = [stall, trace, out_of_memory, *[lambda: None] * 9]
pick.shuffle(scenes)
for scene in [lambda: None] * 3 + scenes:
    step(scene)
for _ in range(200):  # longer than any study of memory that an earlier scene has set off
    step(lambda: kept.append(torch.ones(2**19)))

print("reader alive:", reader.is_alive())
done.set()
reader.join(60)
print("lost:", alarm.lost, "gradients:", digest.hexdigest())
print(*calls)
