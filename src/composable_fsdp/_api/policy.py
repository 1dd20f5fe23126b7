"""Which submodules a policy chooses."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import nn

from .._errors import ShardingError
from .arguments import wrong

Policy = Collection[type[nn.Module]] | type[nn.Module] | Callable[[nn.Module], bool] | str | Any
"""A set of classes, a predicate, torch's `ModuleWrapPolicy`, or `"auto"`."""

_EXPECTED = 'a set of module classes, a function of a module, a ModuleWrapPolicy or "auto"'
_UNITS_BY_SIZE = 8


def choose(root: nn.Module, policy: Policy) -> list[nn.Module]:
    """The submodules of `root` that `policy` matches, parents first. `root` is not among them."""
    if policy is None:
        return []
    if isinstance(policy, str):
        if policy != "auto":
            raise wrong("policy", policy, _EXPECTED)
        return list(dict.fromkeys(_repeated_blocks(root))) or _by_size(root)
    matches = _predicate(policy)
    chosen = [module for module in list(root.modules())[1:] if matches(module)]
    if not chosen and not matches(root):
        classes = ", ".join(sorted({type(module).__name__ for module in list(root.modules())[1:]})[:12])
        raise ShardingError(f"policy matches no submodule. The classes there are: {classes or 'none'}.")
    return chosen


def _predicate(policy: Any) -> Callable[[nn.Module], bool]:
    classes = getattr(policy, "_module_classes", policy)
    classes = [classes] if isinstance(classes, type) else classes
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


def _size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters() if not nn.parameter.is_lazy(param))


def _is_container(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost siblings of one class that have submodules, unless they are just stacks of blocks."""
    by_class = defaultdict(list)
    for child in module.children():
        if _size(child) and not _is_container(child) and any(map(_size, child.children())):
            by_class[type(child)].append(child)
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    declared = set(getattr(module, "_no_split_modules", None) or ())
    if named := [sub for sub in list(module.modules())[1:] if type(sub).__name__ in declared and _size(sub)]:
        inner = {id(below) for block in named for below in list(block.modules())[1:]}
        yield from (block for block in named if id(block) not in inner)
        return
    for child in module.children():
        siblings = by_class.get(type(child), [])
        repeated = child in siblings and (len(siblings) > 1 or isinstance(module, nn.ModuleList))
        inside = [] if repeated and is_list and not _is_stage(child) else list(_repeated_blocks(child))
        yield from inside or [child] * repeated


def _is_stage(module: nn.Module) -> bool:
    """Whether `module` is little more than one list of like blocks, as the stages of a ResNet are."""
    children = [child for child in module.children() if _size(child)]
    if len(children) == 1:
        return _is_stage(children[0])
    alike = len({type(child) for child in children}) == 1 and all(
        any(map(_size, c.children())) for c in children
    )
    return isinstance(module, nn.Sequential | nn.ModuleList) and alike


def _by_size(root: nn.Module) -> list[nn.Module]:
    """The innermost modules that hold a fair share of the parameters. The rest goes to their parents."""
    least, chosen, seen = max(_size(root) // (2 * _UNITS_BY_SIZE), 1), [], set()

    def unclaimed(module: nn.Module) -> int:
        if id(module) in seen:
            return 0
        seen.add(id(module))
        own = sum(p.numel() for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p))
        size = own + sum(map(unclaimed, module.children()))
        if size < least or module is root or _is_container(module):
            return size
        chosen.append(module)
        return 0

    unclaimed(root)
    return chosen[::-1]
