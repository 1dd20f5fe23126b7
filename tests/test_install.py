"""The wheel, and a git URL, in an environment that has torch and nothing of this checkout."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import venv

import pytest
from packaging.requirements import Requirement
from support.docs import ROOT, code_of


def run(*command, cwd):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def link_installed(name, site):
    """Puts an installed distribution and what it requires into `site`, to spare their download."""
    distribution = importlib.metadata.distribution(name)
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(distribution.locate_file(top))
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            link_installed(requirement.name, site)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.soak)])
def test_the_readme_and_the_commands_run_after_an_install(tmp_path, source):
    clone, home = tmp_path / "clone", tmp_path / "env"
    shutil.copytree(ROOT / "src", clone / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, clone, cwd=tmp_path)
        (target,) = tmp_path.glob("*.whl")
    else:
        for command in (["init"], ["add", "."], ["commit", "--message", "Copy"]):
            run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *command, cwd=clone)
        target = f"git+{clone.as_uri()}"
    venv.create(home, symlinks=True)
    (site,) = home.glob("lib/*/site-packages")
    link_installed("torch", site)
    run(sys.executable, "-m", "pip", "--python", home / "bin" / "python", "install", target, cwd=tmp_path)
    assert (site / "composable_fsdp" / "py.typed").exists()

    (tmp_path / "train.py").write_text(code_of(ROOT / "README.md"))
    (tmp_path / "mine.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(8, 8)\n")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    run(home / "bin" / "python", *launcher * (source == "wheel"), "train.py", cwd=tmp_path)
    command = home / "bin" / "composable-fsdp"
    assert "0.linear1.weight" in run(command, "inspect", "checkpoint", "--verify", cwd=tmp_path)
    run(command, "consolidate", "checkpoint", "model.safetensors", cwd=tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_size > 4_000_000
    assert "Linear" in run(command, "plan", "mine:build", "--world-size", "4", cwd=tmp_path)
