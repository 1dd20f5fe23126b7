"""Which submodules a policy chooses."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from .._errors import ShardingError
from .arguments import wrong

Policy = Collection[type[nn.Module]] | type[nn.Module] | Callable[[nn.Module], bool] | str | Any
"""A set of classes, a predicate, any of FSDP1's wrap policies, or `"auto"`."""

_EXPECTED = 'a set of module classes, a function of a module, a wrap policy of FSDP1 or "auto"'
_UNITS_BY_SIZE = 8
LARGE_LAYER = 1 << 23
"""In elements. A smaller layer saves too little memory to be worth messages of its own."""


def choose(root: nn.Module, policy: Policy) -> list[nn.Module]:
    """The submodules of `root` that `policy` matches, parents first. `root` is not among them."""
    if policy is None:
        return []
    if isinstance(policy, str):
        if policy != "auto":
            raise wrong("policy", policy, _EXPECTED)
        return list(dict.fromkeys(_repeated_blocks(root))) or _by_size(root)
    if hasattr(policy, "_run_policy"):
        matches = _fsdp1_object(root, policy)
    else:
        matches = _fsdp1_function(root, policy) if _is_fsdp1_function(policy) else _predicate(policy)
    chosen = [module for module in list(root.modules())[1:] if matches(module)]
    if not chosen and not matches(root):
        classes = ", ".join(sorted({type(module).__name__ for module in list(root.modules())[1:]})[:12])
        raise ShardingError(f"policy matches no submodule. The classes there are: {classes or 'none'}.")
    return chosen


def large_layers(root: nn.Module, policy: Policy, chosen: Iterable[nn.Module]) -> list[nn.Module]:
    """What `"auto"` makes units of beside the `chosen` blocks: large embeddings and heads that are not tied.

    In the root they would be gathered, and their full gradients kept, for the whole step.
    """
    if policy != "auto":
        return []
    taken = {id(sub) for block in chosen for sub in block.modules()}
    uses = Counter(id(param) for _, param in root.named_parameters(remove_duplicate=False))
    return [
        layer
        for layer in list(root.modules())[1:]
        if id(layer) not in taken
        and not (list(layer.children()) or _is_container(layer) or isinstance(layer, torch.jit.ScriptModule))
        and _size(layer) >= LARGE_LAYER
        and all(uses[id(param)] == 1 for param in layer.parameters())
    ]


def _fsdp1_object(root: nn.Module, policy: Any) -> Callable[[nn.Module], bool]:
    """`ModuleWrapPolicy` and `CustomPolicy`."""
    targets = policy._run_policy(root, set(), {})
    for name, module in root.named_modules():
        if targets.get(module):
            raise ShardingError(
                f"policy gives {name or 'the root'} settings of its own: {', '.join(targets[module])}. Call "
                "fully_shard on that module first, with those settings, and have the policy return a bool."
            )
    return lambda module: module in targets


def _is_fsdp1_function(policy: Any) -> bool:
    try:
        return not isinstance(policy, type | nn.Module) and "recurse" in inspect.signature(policy).parameters
    except (TypeError, ValueError):  # no function, or a built-in
        return False


def _fsdp1_function(root: nn.Module, policy: Any) -> Callable[[nn.Module], bool]:
    """As FSDP1, ask on the way down whether to go on, and on the way up whether what is left is a unit."""
    try:
        inspect.signature(policy).bind(module=root, recurse=True, nonwrapped_numel=0)
    except TypeError as error:
        raise ShardingError(
            f"policy must take module, recurse and nonwrapped_numel, as in FSDP1: {error}. Give its other "
            "arguments with functools.partial."
        ) from error
    targets: set[nn.Module] = set()

    def claimed(module: nn.Module) -> int:
        size = _size(module)
        if not policy(module=module, recurse=True, nonwrapped_numel=size):
            targets.update({module} & {root})  # A model that is too small to divide is one unit.
            return 0
        inner = sum(map(claimed, module.children()))
        if _is_container(module) or not policy(module=module, recurse=False, nonwrapped_numel=size - inner):
            return inner
        targets.add(module)
        return size

    claimed(root)
    return lambda module: module in targets


def _predicate(policy: Any) -> Callable[[nn.Module], bool]:
    classes = [policy] if isinstance(policy, type) else policy
    if isinstance(classes, Collection) and not isinstance(classes, nn.Module):
        for kind in classes:
            if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
                raise wrong("Each member of policy", kind, "a subclass of nn.Module")
        return lambda module: isinstance(module, tuple(classes))
    if isinstance(policy, nn.Module) or not callable(policy):
        raise wrong("policy", policy, _EXPECTED)
    try:
        inspect.signature(policy).bind(None)
    except TypeError as error:
        raise ShardingError(f"policy must take one argument, the module: {error}.") from error
    except ValueError:
        pass  # a built-in with no signature
    return lambda module: bool(policy(module))


def _numel(params: Iterable[nn.Parameter]) -> int:
    return sum(param.numel() for param in params if not nn.parameter.is_lazy(param))


def _size(module: nn.Module) -> int:
    return _numel(module.parameters())


def _is_container(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)


def _shapes(module: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(param.shape) for param in module.parameters() if not nn.parameter.is_lazy(param)]


def _matrices(module: nn.Module) -> int:
    """How many weight matrices `module` has. A layer has one, beside its bias and norm. A block has more."""
    return 0 if _is_container(module) else sum(len(shape) > 1 for shape in _shapes(module))


def _repeated_blocks(parent: nn.Module, *, in_stage: bool = False) -> Iterator[nn.Module]:
    """The outermost blocks that repeat, and the like layers of plain stacks."""
    children = [child for child in parent.children() if _size(child)]
    classes = Counter(map(type, children))
    layouts = Counter(tuple(_shapes(child)) for child in children)
    for child in children:
        matrices, repeats = _matrices(child), classes[type(child)] > 1
        listed = isinstance(parent, nn.ModuleList) or (in_stage and _is_list(parent))
        if matrices > 1 and (repeats or listed):
            has_equal = _is_list(parent) and not _is_list(child) and layouts[tuple(_shapes(child))] > 1
            if has_equal or not _is_stage(child):
                yield child
            else:
                yield from _repeated_blocks(child, in_stage=True)
        elif matrices == 1 and repeats and _is_list(parent):
            yield child
        else:
            yield from _repeated_blocks(child, in_stage=in_stage)


def _is_stage(module: nn.Module) -> bool:
    """Whether `module` is mostly lists of like blocks, as a ResNet's stages and T5's two stacks are.

    Experts don't count: each batch picks other ones, so they are best gathered with their block.
    """
    listed = set[nn.Parameter]()
    for name, inner in module.named_modules():
        if _is_list(inner) and "expert" not in name:
            members = [member for member in inner.children() if _matrices(member)]
            if len(set(map(type, members))) == 1 and all(_matrices(member) > 1 for member in members):
                listed.update(inner.parameters())
    tables = {sub.weight for sub in module.modules() if isinstance(sub, nn.Embedding)}
    return 2 * _numel(listed) > _numel(set(module.parameters()) - tables)


def _by_size(root: nn.Module) -> list[nn.Module]:
    """The innermost modules that hold a fair share of the parameters. The rest goes to their parents."""
    largest = max((_numel([param]) for param in root.parameters()), default=0)
    least, chosen, seen = max(min(_size(root) // (2 * _UNITS_BY_SIZE), largest), 1), [], set()

    def unclaimed(module: nn.Module) -> int:
        if id(module) in seen:
            return 0
        seen.add(id(module))
        size = _numel(module.parameters(recurse=False)) + sum(map(unclaimed, module.children()))
        if size < least or module is root or _is_container(module):
            return size
        chosen.append(module)
        return 0

    unclaimed(root)
    return chosen[::-1]
