"""Each cause of a sync gets its own advice, and following that advice ends the finding."""

import math
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from obsrt.record.keys import Site
from obsrt.record.quotes import quoted
from obsrt.record.statements import statement

HAS_COLUMNS = sys.version_info >= (3, 11)


@pytest.fixture
def given(gpu):
    x = torch.arange(4.0, device=gpu)
    return SimpleNamespace(x=x, i=x.long()[2], host=torch.arange(4), total=x.sum(), rows=x.long())


def stops_on_nan(given):
    value = given.x.sum().item()
    if math.isnan(value):
        raise ArithmeticError


def logs(given):
    value = given.x.sum().item()
    return f"{value:.2f}"


def sets_one_element(given):
    given.x[0] = 1.0


def aligns(given):
    scores, labels = given.x.expand(4, 2, 4).log_softmax(2), given.rows[1:3].view(2, 1)
    torch.ctc_loss(scores, labels, given.rows[2:], given.rows[1:2].repeat(2))


def chained(given):
    return given.host[
        given.x.argmax()
        .item()
    ]  # fmt: skip


CASES = {
    "a test": ("branch", lambda g: 1 if g.x.sum() > 0 else 0, lambda g: torch.where(g.i > 0, 1, 0)),
    "equal": (
        "branch",
        lambda g: torch.equal(g.x, g.x + 1),
        lambda g: torch._assert_async(g.i > 0),
    ),
    "item": ("read", logs, lambda g: g.total.add_(g.x.sum().detach())),
    "format": ("read", lambda g: f"{g.total}", None),
    "a mask": ("size", lambda g: g.x[g.x > 1], lambda g: g.x * (g.x > 1)),
    "nonzero": ("size", lambda g: g.x.nonzero(), None),
    "repeats": (
        "size",
        lambda g: g.x.repeat_interleave(g.rows),
        lambda g: g.x.repeat_interleave(g.rows, output_size=6),
    ),
    "inverse": (
        "check",
        lambda g: torch.linalg.inv(torch.diag(g.x + 1)),
        lambda g: torch.linalg.inv_ex(torch.diag(g.x + 1)),
    ),
    "classes": (
        "check",
        lambda g: functional.one_hot(g.rows),
        lambda g: functional.one_hot(g.rows, 4),
    ),
    "a list": (
        "upload",
        lambda g: torch.tensor([1, 2], device="cuda"),
        lambda g: torch.arange(1, 3, device="cuda"),
    ),
    "a host index": ("argument", lambda g: g.x[torch.arange(2)], lambda g: g.x[g.rows]),
    "tolist": ("download", lambda g: g.x.tolist(), None),
    "into pageable memory": (
        "pageable",
        lambda g: g.host.copy_(g.rows, non_blocking=True),
        lambda g: torch.empty(4, pin_memory=True).copy_(g.x, non_blocking=True),
    ),
    "a number at indices": (
        "assignment",
        lambda g: g.x.__setitem__(g.rows, 0.0),
        lambda g: g.x.index_fill_(0, g.rows, 0.0),
    ),
    "a number at one place": (
        "assignment" if HAS_COLUMNS else "upload",
        sets_one_element,
        lambda g: g.x[0].fill_(1.0),
    ),
    "a 0-d value": (
        "check",
        lambda g: g.x.masked_fill(g.x > 1, g.total),
        lambda g: g.x.masked_fill(g.x > 1, 6.0),
    ),
    "lengths that go down and up": ("kernel", aligns, None),
    "synchronize": ("wait", lambda g: torch.cuda.synchronize(), None),
}
BY_USE = {
    "a 0-d index": ("index", lambda g: g.host[g.i], lambda g: g.x[g.i[None]]),
    "a list's index": ("index", lambda g: [1, 2, 3][g.i.item()], None),
    "a slice": ("index", lambda g: g.x[: g.i], None),
    "a chain of calls": ("index", chained, None),
    "a size": ("number", lambda g: torch.zeros(g.i, device="cuda"), None),
    "a range": ("number", lambda g: range(int(g.i)), None),
    "a later test": ("branch", stops_on_nan, None),
}
if HAS_COLUMNS:
    CASES["a list as an index"] = "argument", lambda g: g.x[[0, 2]], None
CASES |= {name: (x if HAS_COLUMNS else "read", *rest) for name, (x, *rest) in BY_USE.items()}


@pytest.mark.parametrize("name", CASES)
def test_a_sync_gets_its_cause_and_the_advice_ends_it(found, given, name):
    cause, faulty, fixed = CASES[name]
    (finding,) = found(lambda step: faulty(given))
    assert (finding.kind, finding.cause, finding.inner) == ("sync", cause, None)
    assert ("depends on the data" in finding.title) == (cause == "size")
    assert ("detach()" in finding.advice) == (cause in ("read", "download"))
    if fixed:
        assert found(lambda step: fixed(given)) == []


def test_the_tables_that_a_kernel_uploads_without_waiting_are_no_finding(found, given):
    assert found(lambda step: [torch._chunk_cat([given.x], 0, 2) for _ in range(16)]) == []


def test_torchs_own_line_is_shown_when_it_is_the_one_that_asks(found, given):
    (finding,) = found(lambda step: functional.gaussian_nll_loss(given.x, given.x, given.x + 1))
    shown = finding.quoted(quoted([finding.site, finding.inner]))
    assert finding.cause == "check" and shown.site.startswith("test_sync_causes.py")
    assert shown.inner.function == "gaussian_nll_loss"
    assert "if torch.any(var < 0)" in shown.inner.statement


@pytest.mark.parametrize(
    ("source", "line", "whole"),
    [
        ("if (\n  a  # why\n  and b\n):\n  c\nelse:\n  d\n", 1, "if a and b:"),
        ("if a:\n  b\nelif (\n  c\n):\n  d\n", 4, "if c:"),
        ("def f():\n  x = g(\n    1,\n    y.item(),\n  )\n", 4, "x = g(1, y.item())"),
        ("for x in y:  # kept\n  z\n", 1, "for x in y:  # kept"),
        ("try:\n  a\nexcept E:\n  b\n", 3, "except E:"),
        ("x = (\n  '\\d' not python\n", 2, "'\\d' not python"),
        ("x = [\n" + "1,\n" * 500 + "]\n", 2, ("x = [" + "1, " * 500)[:297] + "..."),
    ],
)
def test_a_statement_is_shown_whole_and_on_one_line(tmp_path, watch, source, line, whole):
    (path := tmp_path / "program.py").write_text(source)
    with watch():
        assert statement(Site(str(path), line)) == whole
