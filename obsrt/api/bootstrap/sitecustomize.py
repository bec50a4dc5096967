"""Starts obsrt in the interpreter that `obsrt run` becomes, and in the Pythons that it spawns.

Python imports this from PYTHONPATH, or through obsrt.pth where a shell has replaced that. It takes
itself out of sight, so that the program sees the path, the environment and the `sitecustomize` that
it would have had. A child gets this far and no further unless it imports torch, and it may be any
Python, so this file keeps to old syntax.
"""

import _posixsubprocess
import os
import sys

TYPE_CHECKING = False  # importing typing would slow every child
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_HERE = os.path.dirname(__file__)
_HANDOVER = "_OBSRT_HANDOVER"


def _import(name: str) -> "ModuleType":
    sys.path.append(_HERE.rsplit(os.sep, 3)[0])  # obsrt may not be installed
    try:
        __import__(name)
    finally:
        sys.path.pop()
    return sys.modules[name]


class _AwaitTorch:
    def __init__(self, handover: str, is_outermost: bool) -> None:
        self._handover, self._is_outermost = handover, is_outermost

    def find_spec(self, name: str, path: object, target: object = None) -> object:
        if name != "torch":
            return None
        sys.meta_path.remove(self)  # type: ignore[arg-type]
        try:
            hook = _import("obsrt.base.installed").AfterImport
        except (ImportError, SyntaxError, TypeError):  # a Python that obsrt does not run on
            return None
        return hook(name, self._follow).find_spec(name, path, target)

    def _follow(self) -> None:
        _import("obsrt.api.launch").follow(self._handover, self._is_outermost)


def _pass_on(handover: str) -> None:
    """Adds obsrt's two variables to each environment on its way to a child."""

    def added(given: "Any") -> "dict[bytes, bytes]":
        variables = {os.fsencode(name): os.fsencode(value) for name, value in given.items()}
        if _HANDOVER.encode() not in variables:  # or else it is an `obsrt run` of its own
            path = filter(None, [os.fsencode(_HERE), variables.get(b"PYTHONPATH")])
            variables[b"PYTHONPATH"] = b":".join(path)
            variables[_HANDOVER.encode()] = handover.encode()
        return variables

    def fork_exec(*args: "Any") -> "Any":
        if args[5] is None:  # it inherits; but setting os.environ may have undone this
            inherit()
            return real_fork_exec(*args)
        variables = added(dict(each.split(b"=", 1) for each in args[5]))
        return real_fork_exec(*args[:5], list(map(b"=".join, variables.items())), *args[6:])

    def with_environment(real: "Any") -> "Any":
        def call(path: "Any", argv: "Any", env: "Any", **options: "Any") -> "Any":
            return real(path, argv, added(os.environ if env is None else env), **options)

        return call

    def inherit() -> None:
        variables = added(os.environ)
        for name in (b"PYTHONPATH", _HANDOVER.encode()):
            os.putenv(name, variables[name])

    real_fork_exec: Any = _posixsubprocess.fork_exec
    _posixsubprocess.fork_exec = fork_exec
    if hasattr(sys.modules.get("subprocess"), "_fork_exec"):
        sys.modules["subprocess"]._fork_exec = fork_exec  # type: ignore[attr-defined]
    for name in ("execve", "posix_spawn", "posix_spawnp"):
        setattr(os, name, with_environment(getattr(os, name)))
    inherit()


def _start() -> None:
    handover = os.environ.pop(_HANDOVER, None)
    first, _, company = os.environ.pop("_OBSRT_FIRST", "").partition(" ")
    others = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each != _HERE]
    if not others:
        del os.environ["PYTHONPATH"]
    elif "PYTHONPATH" in os.environ:
        os.environ["PYTHONPATH"] = os.pathsep.join(others)
    sys.path.remove(_HERE)

    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = this  # the import system expects to find one
    finally:
        if handover and first == str(os.getpid()):
            _import("obsrt.api.launch").start_watching(handover)
        elif handover and company != "alone":
            sys.meta_path.insert(0, _AwaitTorch(handover, bool(first)))  # type: ignore[arg-type]
        if handover and company != "alone":
            _pass_on(handover)


_start()
