"""Compiles obsrt's C++ against the installed torch, once for each torch, compiler and source.

Building at install time would bind to the torch of pip's build environment, not the user's.
"""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from obsrt.base.errors import BuildError
from obsrt.base.faults import pass_on
from obsrt.base.installed import find_torch
from obsrt.base.messages import say
from obsrt.base.shared_layout import cpp_header

_PACKAGE = Path(__file__).parent.parent
_FLAGS = ("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-fno-plt")
_GET_A_COMPILER = "Install g++ 11 or later (apt-get install g++), or set CXX."


class Target(NamedTuple):
    name: str
    title: str
    sources: Path
    headers: tuple[tuple[str, str], ...] = ()  # the names and texts of those that are generated


_LAYOUT = ("shared_layout.h", cpp_header())
PROBE = Target("probe", "the native probe", _PACKAGE / "agent" / "probe" / "csrc", (_LAYOUT,))
SIMULATOR = Target("sim", "the simulated GPUs", _PACKAGE / "sim" / "csrc")


class Compiler(NamedTuple):
    command: list[str]
    version: str


def find_compiler() -> Compiler | None:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            banner = subprocess.run([*command, "--version"], capture_output=True, text=True).stdout
            return Compiler(command, banner.partition("\n")[0])
    return None


def cache_directory(configured: str | None) -> Path:
    if configured:
        return Path(configured)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "obsrt")


def ensure_built(target: Target, cache_dir: str | None) -> Path:
    """The target's library, from the cache if it is there."""
    cache = cache_directory(cache_dir)
    try:
        compiler = find_compiler()
        prefix = f"{target.name}-{_source_key(target)}-"
        if compiler is None:
            # An image may be built in one stage and run in another that has no compiler.
            if library := _cached(cache, prefix):
                return library
            raise BuildError(f"cannot build {target.title}: no C++ compiler. {_GET_A_COMPILER}")
        prefix += f"{_digest(repr(compiler).encode())}-"
        return _cached(cache, prefix) or _build_once(target, compiler, cache, prefix)
    except OSError as error:
        pass_on(error)
        raise BuildError(
            f"cannot build {target.title} in {cache}: {error}. "
            "Set OBSRT_CACHE_DIR to a writable directory."
        ) from None


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:12]


def _source_key(target: Target) -> str:
    torch = find_torch()
    facts = (torch.version, torch.commit, sys.platform, os.uname().machine, _FLAGS)
    files = sorted(target.sources.iterdir())
    return _digest(repr((facts, target.headers)).encode(), *(file.read_bytes() for file in files))


def _cached(cache: Path, prefix: str) -> Path | None:
    # The name ends in a digest of the content, because loading a cut file kills the process.
    for library in sorted(cache.glob(f"{prefix}*.so")):
        if library.stem.endswith(_digest(library.read_bytes())):
            return library
    return None


def _build_once(target: Target, compiler: Compiler, cache: Path, prefix: str) -> Path:
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / f"{prefix}lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for another process to build {target.title}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if library := _cached(cache, prefix):
            return library
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            built = _compile(target, compiler, Path(scratch), log=cache / f"{prefix}log")
            return built.replace(cache / f"{prefix}{_digest(built.read_bytes())}.so")


def _compile(target: Target, compiler: Compiler, scratch: Path, log: Path) -> Path:
    torch = find_torch()

    def run(*arguments: str | Path) -> None:
        result = subprocess.run(
            [*compiler.command, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if result.returncode:
            log.write_text(result.stdout + result.stderr)
            lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
            cause = next((line for line in lines if "error:" in line), lines[-1])
            raise BuildError(
                f"cannot build {target.title}: {shlex.join(compiler.command)} failed with "
                f"'{cause[:300]}' (all of it is in {log}). {_GET_A_COMPILER}"
            )

    say(f"building {target.title} for torch {torch.version}; this happens once")
    started = time.monotonic()
    for name, text in target.headers:
        (scratch / name).write_text(text)
    flags = (*_FLAGS, "-I", scratch, "-isystem", torch.root / "include")
    objects = {file: scratch / f"{file.stem}.o" for file in target.sources.glob("*.cpp")}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [
            pool.submit(run, *flags, "-c", file, "-o", output)
            for file, output in sorted(objects.items(), reverse=True)  # typed.cpp is the slowest
        ]
        for done, job in enumerate(as_completed(jobs), 1):
            job.result()
            say(f"  compiled {done} of {len(jobs)} files, {time.monotonic() - started:.0f} s")
    library = scratch / "library.so"
    # No rpath: torch is imported first, so the build works wherever this torch is installed.
    linked = (f"-L{torch.root / 'lib'}", "-lc10", "-ltorch_cpu")
    run("-shared", "-s", *sorted(objects.values()), *linked, "-o", library)
    return library
