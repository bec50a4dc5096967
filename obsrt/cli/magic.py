"""The `%%obsrt` cell magic, which `%load_ext obsrt` adds to IPython. See docs/running.md."""

import argparse
import ast
import contextlib
import dataclasses
import shlex
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import output_can_be_silenced
from IPython.display import display

from obsrt import sim
from obsrt.agent.placement.policies import policy
from obsrt.api.session import Session
from obsrt.api.span import Span
from obsrt.base.errors import ObsrtError
from obsrt.base.messages import say_once
from obsrt.base.settings import DECLARATIONS, Settings
from obsrt.cli.options import Parser, add_settings, settings_from
from obsrt.record import running
from obsrt.record.recording import Recording
from obsrt.views.notebook import Report

_SETTINGS = ("policy", "simulate_gpus", "simulate_memory", "probe", "anatomy", "report")


class _Parser(Parser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"%%obsrt: {message}") from None


def load_ipython_extension(shell: Any) -> None:
    """Add `%%obsrt`. IPython calls this for `%load_ext obsrt`."""
    about = "Watch the cell, and show its report."
    parser = _Parser(prog="%%obsrt", description=about, add_help=False)
    add_settings(parser, _SETTINGS)
    parser.add_argument("--into", metavar="NAME", help="Also keep the report in this variable.")

    def obsrt(line: str, cell: str) -> object:
        __tracebackhide__ = True
        args = _parsed(parser, line)
        run, watching = _compiled(shell, line, cell), contextlib.ExitStack()
        try:
            recording = watching.enter_context(_watched(args))
        except ObsrtError as error:
            parser.error(str(error))
        try:
            return run()
        finally:
            watching.close()
            report = Report(recording())
            if args.into:
                shell.user_ns[args.into] = report
            display(report)

    obsrt.__doc__ = parser.format_help()
    shell.register_magic_function(output_can_be_silenced(obsrt), "cell")


def _parsed(parser: Parser, line: str) -> argparse.Namespace:
    try:
        args = parser.parse_args(shlex.split(line, comments=True))
    except ValueError as error:  # of a quotation mark
        parser.error(str(error))
    if args.into is not None and not args.into.isidentifier():
        parser.error(f"--into takes a variable's name, not {args.into!r}.")
    return args


def _compiled(shell: Any, line: str, cell: str) -> Callable[[], object]:
    """Under the cell's own number, with its lines numbered as on the screen."""
    __tracebackhide__ = True
    blank = cell[: len(cell) - len(cell.lstrip())].count("\n")  # which the transformation drops
    source = f"# %%obsrt {line}\n" + "\n" * blank + shell.transform_cell(cell)
    file = shell.compile.cache(source, shell.displayhook.prompt_count)
    tree = shell.transform_ast(shell.compile.ast_parse(source, file))
    last = tree.body.pop().value if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    body = shell.compile(tree, file, "exec")
    result = last and shell.compile(ast.Expression(last), file, "eval")

    def run() -> object:
        __tracebackhide__ = True
        exec(body, shell.user_global_ns, shell.user_ns)
        return result and eval(result, shell.user_global_ns, shell.user_ns)

    return run


@contextlib.contextmanager
def _watched(args: argparse.Namespace) -> Iterator[Callable[[], Recording]]:
    settings = settings_from(args)
    if running.now is None:
        with Session(dataclasses.replace(settings, port=None, summary=False)) as session:
            yield session._recording
        return
    _check_fit(args, settings, running.now.session.settings)
    say_once("while a session is running, a cell's report has no times by line or module.")
    span = Span(running.now)
    with policy(args.policy) if args.policy else contextlib.nullcontext(), span:
        yield span.recording


def _check_fit(args: argparse.Namespace, asked: Settings, has: Settings) -> None:
    """Of a running session's settings, only the policy can change for one cell."""
    if gpus := sim.enabled():  # they outlast the session that added them
        has = dataclasses.replace(has, simulate_gpus=gpus[0], simulate_memory=gpus[1])
    clashes = [
        DECLARATIONS[name].flag
        for name in _SETTINGS
        if name != "policy" and getattr(args, name) and getattr(asked, name) != getattr(has, name)
    ]
    if clashes := clashes + ["--config"] * bool(args.config):
        raise ObsrtError(
            f"a session is already running, and {' and '.join(clashes)} cannot change it. "
            "Leave that out, or first call obsrt.current_session().stop()."
        )
