"""Imports point down only, and the package stands on torch alone."""

import ast
import subprocess
import sys
from pathlib import Path

import composable_fsdp

ROOT = Path(composable_fsdp.__file__).parent
LAYERS = [
    {"_errors", "_layout", "_torch", "_tree"},
    {"_options"},
    {"_transport"},
    {"_tensor"},
    {"_runtime"},
    {"_api"},
    {"_checkpoint"},
    {"_planner", "integrations", "testing"},
    {"_cli"},
    {"__init__", "__main__"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def imports():
    for file in ROOT.rglob("*.py"):
        parts = file.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((parts, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                package = ["composable_fsdp", *parts[: len(parts) - node.level]] if node.level else []
                yield from (
                    (parts, ".".join(filter(None, [*package, node.module, a.name]))) for a in node.names
                )


def test_no_layer_imports_from_one_above_or_beside_it():
    wrong = []
    for parts, name in imports():
        package, target, *_ = [*name.split("."), ""]
        if package == "composable_fsdp" and target != parts[0] and HEIGHT.get(target, 99) >= HEIGHT[parts[0]]:
            wrong.append(f"{'/'.join(parts)} imports {name}")
    assert wrong == []


def test_the_engine_is_our_own():
    peers = ("torch.distributed.fsdp", "torch.nn.parallel", "torch_xla.distributed.fsdp", "_composable")
    assert [name for _, name in imports() if any(peer in name for peer in peers)] == []


def test_importing_the_package_imports_nothing_optional():
    optional = ["torch_xla", "transformers", "lightning", "peft", "matplotlib", "hypothesis", "safetensors"]
    code = f"import sys, composable_fsdp; print([name for name in {optional} if name in sys.modules])"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "[]\n"
    )
