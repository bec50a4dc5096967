"""Installs into a fresh environment outside the checkout, as a user would."""

import shutil
import sys
import sysconfig

import pytest
import torch
from processes import ROOT, announced_port, background, get, prometheus, succeed

pytestmark = pytest.mark.slow


def wheel(directory):
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", directory, ROOT)
    return next(directory.glob("obsrt-*.whl"))


def git_url(directory):
    """A repository of the files as they are now, committed or not."""
    repository = directory / "repository"
    for name in ("obsrt", "dashboards", "deploy"):
        shutil.copytree(ROOT / name, repository / name)
    for name in ("pyproject.toml", "prometheus.yml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        succeed("git", *command, cwd=repository)
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_installed_demo_is_scraped_by_prometheus(tmp_path, source):
    venv, log = tmp_path / "venv", tmp_path / "log"
    succeed(sys.executable, "-m", "venv", "--without-pip", venv)
    python = venv / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    succeed(*pip, "install", "--no-deps", source(tmp_path))
    # The dependencies are borrowed, because torch is gigabytes.
    packages = sysconfig.get_path("purelib", vars={"base": venv})
    with open(f"{packages}/borrowed.pth", "w") as file:
        print(torch.__path__[0].removesuffix("/torch"), file=file)
    where = succeed(python, "-c", "import obsrt; print(obsrt.__file__)", cwd=tmp_path).stdout
    assert where.startswith(str(venv))

    with background(venv / "bin" / "obsrt", "demo", "--port=0", log=log, cwd=tmp_path) as demo:
        port = announced_port(demo, log)
        with prometheus(tmp_path, port) as server:
            assert server.wait("obsrt_placement_warnings_total")[0][0]["op"] == "aten::mul"
            assert server.query('obsrt_build_info{probe="native"}')
        succeed("promtool", "check", "metrics", input=get(f"http://127.0.0.1:{port}/metrics"))
        assert "uPlot" in get(f"http://127.0.0.1:{port}/page.js")

    succeed(venv / "bin" / "obsrt", "dashboards", "export", "out", cwd=tmp_path)
    succeed("promtool", "check", "config", tmp_path / "out" / "prometheus.yml")
    for name in ("dashboards", "deploy"):
        written, own = (
            {path.relative_to(root) for path in root.glob(f"{name}/**/*") if path.name != ".env"}
            for root in (tmp_path / "out", ROOT)
        )
        assert written == own
