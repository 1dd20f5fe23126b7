"""`install`, `uninstall` and the launcher."""

import functools
import logging
import subprocess
import sys
import types

import pytest
from torch.distributed import fsdp
from torch.distributed._composable import fsdp as older

from composable_fsdp import fsdp2

IMPORTS = """
from torch.distributed.fsdp import fully_shard as shard, register_fsdp_forward_method
from composable_fsdp.fsdp2 import fully_shard as ours
"""


@pytest.fixture(autouse=True)
def _uninstalled():
    yield
    fsdp2.uninstall()


def imported(monkeypatch, name, code=IMPORTS):
    monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
    exec(code, vars(module))
    return module


def leads_here(function):
    return function.__module__.startswith("composable_fsdp")


def test_names_lead_here_from_install_to_uninstall_wherever_they_were_imported(monkeypatch, caplog):
    def functions():
        named = [f for module in modules for f in (module.shard, module.register_fsdp_forward_method)]
        return [leads_here(function) for function in (fsdp.fully_shard, older.fully_shard, *named)]

    modules = [imported(monkeypatch, "early")]
    assert not any(functions())
    with caplog.at_level(logging.INFO):
        assert fsdp2.install() == fsdp2.install() == []
    assert [record.levelname for record in caplog.records] == ["WARNING"] and "engine" in caplog.text
    modules.append(imported(monkeypatch, "late"))
    assert all(functions()) and fsdp.fully_shard.state is fsdp2.fully_shard.state
    fsdp2.uninstall()
    assert not any(functions()) and all(module.ours is fsdp2.fully_shard for module in modules)


def test_it_says_which_holders_it_cannot_reach(monkeypatch, caplog):
    code = f"{IMPORTS}\ndef wrap(model, how=shard): ...\nclass Plugin:\n    method = shard"
    imported(monkeypatch, "library", code)
    local, bound = fsdp.fully_shard, functools.partial(fsdp.fully_shard, mesh=None)
    missed = fsdp2.install()
    for words in ("variable local", "a partial", "default argument of library.wrap", "method in library"):
        assert sum(words in holder for holder in missed) == 1 and words in caplog.text
    assert len(missed) == 4 and bound.func is local
    vars(sys.modules["library"]).clear()


SCRIPT = """
import sys, torch, beside
from torch.distributed.fsdp import fully_shard
model = fully_shard(torch.nn.Linear(2, 2))
model(torch.ones(2)).sum().backward()
if not torch.distributed.get_rank():
    print(__name__, sys.argv[1:], type(model.weight).__module__.split(".")[0])
"""


def test_the_launcher_runs_a_script_as_main_on_our_engine(tmp_path):
    (tmp_path / "beside.py").touch()
    (tmp_path / "train me.py").write_text(SCRIPT)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    program = ["-m", "composable_fsdp.fsdp2", tmp_path / "train me.py", "--lr", "3", "-h"]
    done = subprocess.run([*launch, *program], capture_output=True, text=True, timeout=120)
    assert not done.returncode, done.stderr
    assert done.stdout.count("__main__ ['--lr', '3', '-h'] composable_fsdp") == 1  # An older gloo prints too.
    assert done.stderr.count("now runs on its engine") == 1


def test_the_launcher_takes_a_module_and_names_a_script_that_is_missing(tmp_path, monkeypatch, capsys):
    from composable_fsdp.fsdp2.__main__ import main

    (tmp_path / "trains.py").write_text("import sys; print(__name__, sys.argv[1:]); sys.exit(3)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    for arguments, status in ((["-m", "trains", "--", "-m"], 3), (["absent.py"], 2)):
        monkeypatch.setattr(sys, "argv", ["launcher", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        assert ended.value.code == status
    out, err = capsys.readouterr()
    assert out == "__main__ ['--', '-m']\n" and "absent.py does not exist" in err


def test_a_launched_script_is_main_until_its_exit_handlers_have_run(tmp_path):
    (tmp_path / "train.py").write_text(
        "import atexit, pickle\nclass State: pass\n"
        "atexit.register(lambda: print(__file__, bool(pickle.dumps(State))))"
    )
    command = [sys.executable, "-m", "composable_fsdp.fsdp2", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.stdout == f"{tmp_path / 'train.py'} True\n", done.stderr
