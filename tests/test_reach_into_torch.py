"""What the library uses of torch beyond its public names, and what it changes there."""

import ast
import importlib
import multiprocessing
import os
import pkgutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.utils.checkpoint
from support.models import Stack, backward, by_block
from torch import nn

import composable_fsdp
from composable_fsdp import ShardingError, fully_shard, replicate
from composable_fsdp._api import global_hooks
from composable_fsdp._runtime.setup import assumptions
from composable_fsdp._tensor import agreement, dispatch, elementwise, reductions
from composable_fsdp._torch import heap

PRIVATE = {
    "torch": "_C _chunk_cat _disable_dynamo _foreach_add_ _foreach_copy_ _foreach_mul_ _foreach_norm "
    "_functionalize_mutation_counter _functorch _guards _is_functional_tensor _ops _subclasses",
    "torch._library.simple_registry:GenericTorchDispatchRuleHolder": "find",
    "torch._C": "_DisableFuncTorch _DisableTorchDispatch _InferenceMode _are_functorch_transforms_active "
    "_autograd _current_autograd_node _current_graph_task_id _disabled_torch_function_impl _dynamo "
    "_functions _get_dispatch_stack_at _has_storage _increment_version _is_any_autocast_enabled "
    "_len_torch_dispatch_stack _len_torch_function_stack _set_grad_enabled _storage_Use_Count "
    "_accelerator_getStream _set_throw_on_mutable_data_ptr "
    "_swap_tensor_impl _will_engine_execute_node",
    "torch:_C._autograd": "_pop_saved_tensors_default_hooks _push_saved_tensors_default_hooks "
    "_get_sequence_nr _saved_tensors_hooks_is_enabled _top_saved_tensors_default_hooks "
    "_unsafe_set_version_counter",
    "torch:_C._dynamo.eval_frame": "_FrameAction _FrameExecStrategy",
    "torch._dynamo.compiled_autograd": "in_compiled_autograd_region",
    "torch:Tensor": "_backward_hooks _base _make_subclass _make_wrapper_subclass "
    "_post_accumulate_grad_hooks _use_count _version _view_func_unsafe",
    "torch:UntypedStorage": "_cdata",
    "torch:amp.GradScaler": "_unscale_grads_",
    "torch:autograd": "_is_checkpoint_valid",
    "torch:autograd.Variable": "_execution_engine",
    "torch:autograd.function.BackwardCFunction": "_sequence_nr _set_sequence_nr",
    "torch:autograd.profiler": "_is_profiler_enabled",
    "torch:distributed.ProcessGroup": "_device_types _get_backend",
    "torch:distributed.ProcessGroupGloo": "_Options _get_sequence_number_for_group",
    "torch:distributed.ProcessGroupGloo._Options": "_devices _timeout",
    "torch:ops.aten": "_to_copy",
    "torch:ops.aten.add.Tensor": "_schema",
    "torch.distributed.checkpoint._state_dict_stager:StateDictStager": "_offload_tensor",
    "torch.distributed.checkpoint.state_dict": "_StateDictInfo _load_optim_state_dict",
    "torch.distributed.pipelining.stage": "_PipelineStageBase",
    "torch.distributed.device_mesh": "_mesh_resources",
    "torch.distributed.tensor:Partial": "_partition_value",
    "torch.distributed.tensor:DTensor": "_local_tensor _spec",
    "torch.distributed.tensor.placement_types": "_StridedShard",
    "torch.distributed.distributed_c10d": "_get_default_group _get_default_store _new_process_group_helper "
    "_pg_names _world",
    "torch.nn.modules.batchnorm": "_NormBase",
    "torch.optim.optimizer": "_foreach_supported_types",
    "torch.utils": "_foreach_utils _python_dispatch",
    "torch.utils._foreach_utils": "_foreach_supported_types",
    "torch.utils.checkpoint": "_CheckpointFrame _checkpoint_hook _recomputation_hook",
    "torch.utils.data._utils.signal_handling": "_set_worker_signal_handlers",
    "torch.utils.data._utils.worker": "_worker_loop",
    "concurrent.futures.thread": "_worker",
    "multiprocessing.popen_fork:Popen": "_send_signal",
    "runpy": "_run_module_as_main",
    "threading": "_register_atexit",
    "sys": "_current_frames _getframe",
}


def checkpoint_wrapper():
    wrappers = importlib.import_module("torch.distributed.algorithms._checkpoint.checkpoint_wrapper")
    return wrappers.checkpoint_wrapper(nn.ReLU())


OF_INSTANCES = {
    nn.ReLU: "_apply _buffers _call_impl _compiled_call_impl _forward_hooks _forward_hooks_always_called "
    "_forward_pre_hooks _forward_pre_hooks_with_kwargs _modules _non_persistent_buffers_set _parameters",
    multiprocessing.Process: "_popen _start_method _target",
    lambda: nn.ReLU().state_dict(): "_metadata",
    lambda: torch.amp.GradScaler("cpu"): "_init_scale",
    lambda: torch.optim.Adam([torch.ones(1)]): "_init_group _optimizer_step_post_hooks "
    "_optimizer_step_pre_hooks",
    lambda: nn.GRU(1, 1): "_flat_weights _flat_weights_names",
    lambda: nn.MultiheadAttention(1, 1): "_reset_parameters",
    lambda: nn.Parameter(composable_fsdp._tensor.pickled.SavedPart(torch.ones(1), (1,), (0, 1))): "_is_param",
    lambda: torch.compile(nn.ReLU(), backend="eager"): "_orig_mod",
    lambda: torch.compile(lambda: None, backend="eager"): "_torchdynamo_orig_callable",
    lambda: torch.compiler.disable(lambda: None): "_torchdynamo_disable",
    lambda: pkgutil.resolve_name("torch.distributed.fsdp:MixedPrecision")(): "_module_classes_to_ignore",
    lambda: pkgutil.resolve_name("torch.distributed.fsdp.wrap:ModuleWrapPolicy")([]): "_run_policy",
    checkpoint_wrapper: "_checkpoint_wrapped_module",
}
NOT_IN_THIS_BUILD = {
    "_is_initialized": "ProcessGroupNCCL",
    "_get_root_mesh": "DeviceMesh in torch 2.9",
    "_concatenate": "DeviceMesh in torch 2.9",
}
OF_OTHER_LIBRARIES = {
    "_call_s3",
    "_field_defaults",
    "_fields",
    "_hf_peft_config_loaded",
    "_replace",
    "_init_weights",
    "_keys_to_ignore_on_load_unexpected",
    "_keep_in_fp32_modules",
    "_subclass_zeros",
}
"""Beside those in `integrations` and for torch_xla, which their own tests exercise."""


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_each_private_symbol_that_we_use_exists():
    owners = [(pkgutil.resolve_name(path), names) for path, names in PRIVATE.items()]
    owners += [(make(), names) for make, names in OF_INSTANCES.items()]
    assert [
        (owner, name) for owner, names in owners for name in names.split() if not hasattr(owner, name)
    ] == []


def foreign_private_names():
    """Those that the source reads as an attribute, also by `getattr` and its kin, and does not define."""
    used, defined = set(), set()
    for file in Path(composable_fsdp.__file__).parent.rglob("*.py"):
        found = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute):
                own = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", None) == "self"
                (defined if own else found).add(node.attr)
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined.add(node.id)
            elif isinstance(node, ast.Call) and "attr" in ast.unparse(node.func):
                found.update(
                    str(arg.value).partition(".")[0] for arg in node.args if isinstance(arg, ast.Constant)
                )
        used |= set() if {"integrations", "_xla"} & set(file.parts) else found
    return {name for name in used - defined if name.startswith("_") and not name.endswith("__")}


def test_the_source_uses_no_private_symbol_that_is_not_listed():
    listed = {name for names in (*PRIVATE.values(), *OF_INSTANCES.values()) for name in names.split()}
    found = foreign_private_names()
    assert "_swap_tensor_impl" in found and "_version" in found
    assert found - listed - set(NOT_IN_THIS_BUILD) - OF_OTHER_LIBRARIES == set()


def test_each_operator_that_is_matched_by_name_exists():
    names = {*dispatch._BY_NAME, *elementwise.OVERWRITES, *reductions.NAMES}
    names |= agreement._TAKE_A_TERM | agreement._COMPUTE_A_TERM
    newer = {"_foreach_powsum", "_foreach_mm"} if torch.__version__ < "2.13" else set()
    assert {name for name in names if not hasattr(torch.ops.aten, name)} <= newer


SNAPSHOT = """
import gc, os, sys, threading, warnings, torch, torch.distributed, torch.utils.checkpoint

def snapshot():
    found = {"environment": dict(os.environ), "threads": threading.active_count(), "gc": gc.isenabled()}
    for name, module in modules.items():
        for key, value in list(vars(module).items()):
            members = vars(value).items() if isinstance(value, type) else ()
            for member, item in [("", value), *members]:
                size = len(item) if type(item).__name__ in ("list", "dict", "OrderedDict", "set") else None
                found[name, key, member] = id(item), size
    return found

names = "optim.optimizer nn.modules.module utils.checkpoint utils._foreach_utils _tensor autograd.graph"
modules = {name: sys.modules["torch." + name] for name in [*names.split(), "distributed.distributed_c10d"]}
before, safe = snapshot(), set(torch.serialization.get_safe_globals())
import composable_fsdp
print([kind.__name__ for kind in set(torch.serialization.get_safe_globals()) - safe])
print([key for key, value in snapshot().items() if before.get(key) != value])
composable_fsdp.fully_shard(torch.nn.Linear(1, 1))
print(snapshot() != before)
"""


@pytest.mark.slow
def test_importing_the_package_only_lets_torch_load_a_saved_part():
    done = subprocess.run([sys.executable, "-c", SNAPSHOT], capture_output=True, text=True, check=True)
    assert done.stdout.split("\n") == ["['SavedPart']", "[]", "True", ""]


LATE_PIPELINES = """
import sys, torch, torch.distributed as dist, composable_fsdp
from composable_fsdp._api.stages import stages_in

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = composable_fsdp.fully_shard(torch.nn.Linear(1, 1))
print("torch.distributed.pipelining" in sys.modules)
from torch.distributed.pipelining import PipelineStage

PipelineStage(model, 0, 1, torch.device("cpu"))
print(len(stages_in(model)))
"""


@pytest.mark.slow
def test_pipelines_are_imported_only_by_the_program_and_then_watched():
    command, loopback = [sys.executable, "-c", LATE_PIPELINES], os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=loopback, capture_output=True, text=True, check=True)
    assert done.stdout.split()[-2:] == ["False", "1"]


def checkpoints_methods():
    module = torch.utils.checkpoint
    return module._CheckpointFrame.__init__, module.CheckpointFunction.forward


@pytest.mark.parametrize(("shard", "patched"), [(by_block(), True), (replicate, False)])
def test_checkpoint_is_patched_only_inside_a_forward_that_needs_it(shard, patched):
    original, seen = checkpoints_methods(), []
    assert {method.__module__ for method in original} == {"torch.utils.checkpoint"}
    model = shard(Stack())
    model.blocks[0].up.register_forward_hook(lambda *_: seen.append(checkpoints_methods() != original))
    backward(model)
    assert seen == [patched] and checkpoints_methods() == original
    model.blocks[0].down.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        backward(model)
    assert checkpoints_methods() == original


@pytest.fixture
def first_call(monkeypatch):
    """As if no model had been set up, without registering any hook a second time."""
    monkeypatch.setattr(global_hooks, "_hooked", False)
    for name in ("watch_modules", "watch_optimizers", "allow_foreach"):
        monkeypatch.setattr(global_hooks, name, mock.Mock())


@pytest.mark.parametrize("version", ["2.17.0", "2.17.0a0+git1234", "3.0.1+cu140"])
def test_a_newer_torch_gets_one_warning(first_call, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.warns(UserWarning, match=r"tested up to torch 2\.16, and this is") as caught:
        fully_shard(nn.Linear(1, 1))
        replicate(nn.Linear(1, 1))
    assert len(caught) == 1


def test_the_newest_tested_torch_is_the_one_that_the_tests_install():
    makefile = (Path(__file__).parents[1] / "Makefile").read_text()
    assert "VERSION ?= {}.{}\n".format(*assumptions.NEWEST_TESTED) in makefile


@pytest.mark.parametrize(
    ("target", "broken", "message"),
    [
        ("sys.getrefcount", lambda _: 2, "count the references"),
        ("torch._C._storage_Use_Count", lambda _: 2, "count the tensors on a storage"),
        ("composable_fsdp._torch.frames._MODULE_CALL", None, "see a module's calls"),
        ("composable_fsdp._torch.frames._MODULE_APPLY", None, "see a module's calls"),
    ],
)
def test_a_python_or_torch_that_counts_or_calls_otherwise_is_refused(first_call, target, broken, message):
    model = nn.Linear(1, 1)
    with mock.patch(target, broken), pytest.raises(ShardingError, match=message):
        fully_shard(model)
    assert type(model.weight) is nn.Parameter


def test_a_step_whose_frame_cannot_be_found_is_refused():
    optimizer = torch.optim.SGD(fully_shard(nn.Linear(1, 1)).parameters())
    moved = mock.patch("composable_fsdp._torch.frames._OPTIMIZER_STEP", None)
    with moved, pytest.raises(ShardingError, match="can't see when the step ends"):
        optimizer.step()


def test_a_search_of_the_heap_that_would_miss_objects_raises():
    module = nn.ReLU()
    assert any(found is module for found in heap.live_instances(nn.ReLU))
    with mock.patch("gc.get_objects", list), pytest.raises(ShardingError, match="does not list its objects"):
        heap.live_instances(nn.ReLU)
