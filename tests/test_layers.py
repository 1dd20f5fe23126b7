"""Imports point down only, and the package stands on torch alone."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import composable_fsdp

ROOT = Path(composable_fsdp.__file__).parent
LAYERS = [
    {"_errors"},
    {"_layout", "_text", "_torch", "_tree"},
    {"_options", "_region"},
    {"_transport"},
    {"_tensor"},
    {"_runtime"},
    {"_join", "_recompute"},
    {"_api"},
    {"_distribute"},
    {"_checkpoint"},
    {"_check", "_planner", "fsdp2", "integrations", "testing"},
    {"_cli", "_profile"},
    {"__init__", "__main__"},
]
FEATURES = {"_facade", "_offload", "_quantized", "_xla"}
"""Each has files for several layers. The test for circles covers them."""
RUNTIME = ["buckets", "memory", "schedule", "step", "runtime", "units", "optim", "setup"]
OF_FSDP = {("_torch", "fsdp"), ("_torch", "fsdp1")}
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
        if package != "composable_fsdp" or target == parts[0] or {target, parts[0]} & FEATURES:
            continue
        if HEIGHT.get(target, 99) >= HEIGHT[parts[0]]:
            wrong.append(f"{'/'.join(parts)} imports {name}")
    assert wrong == []


def test_the_transports_the_buckets_and_the_schedule_import_no_feature():
    core = [
        name.split(".")[1]
        for parts, name in imports()
        if name.startswith("composable_fsdp.")
        and {"_transport", "buckets", "memory", "schedule"} & set(parts)
    ]
    assert "_torch" in core and not set(core) & {*FEATURES, "_distribute"}


def files_imported():
    """For each file, the package's files that it imports anywhere: in functions, and for types, too."""
    files = {".".join(file.relative_to(ROOT.parent).with_suffix("").parts) for file in ROOT.rglob("*.py")}
    graph = {file: set() for file in files}
    for parts, name in imports():
        above = name.rpartition(".")[0]
        found = files & {name, f"{name}.__init__"} or files & {above, f"{above}.__init__"}
        graph[".".join(["composable_fsdp", *parts])] |= found
    return graph


def test_no_files_import_each_other_in_a_circle():
    graph = files_imported()
    assert "composable_fsdp._runtime.runtime" in graph["composable_fsdp._runtime.units.unit"]
    graphlib.TopologicalSorter(graph).prepare()  # raises, and names the circle


def test_each_file_of_the_runtime_imports_only_from_its_own_layer_and_lower_ones():
    def layer(file):
        _, package, *rest = file.split(".")
        return RUNTIME.index(rest[0]) if package == "_runtime" and rest != ["__init__"] else None

    graph = {file: others for file, others in files_imported().items() if layer(file) is not None}
    assert [
        (file, other)
        for file, others in graph.items()
        for other in others
        if (layer(other) or 0) > layer(file)
    ] == []


def test_the_engine_is_our_own():
    peers = ("torch.distributed.fsdp", "torch.nn.parallel", "torch_xla.distributed.fsdp", "_composable")
    found = {(parts, name) for parts, name in imports() if any(peer in name for peer in peers)}
    in_adapter = {name for parts, name in found if parts[0] == "fsdp2" or parts in OF_FSDP}
    assert {name for _, name in found} == in_adapter and {parts[0] for parts, _ in found} == {
        "fsdp2",
        "_torch",
    }
    assert [name for name in in_adapter if "_fully_shard" in name or "DataParallel" in name] == []


@pytest.mark.slow
def test_importing_the_package_imports_nothing_optional():
    optional = ["torch_xla", "transformers", "lightning", "peft", "matplotlib", "hypothesis", "safetensors"]
    code = f"import sys, composable_fsdp; print([name for name in {optional} if name in sys.modules])"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "[]\n"
    )
