"""Keeps bitsandbytes' layers from holding gathered weights until backward.

They put the weight on their autograd node, past the hooks for saved tensors, and the 8-bit layer keeps it
itself too. So it is taken off after the layer's forward, and put back while that node runs.
"""

from typing import Any

from torch import Tensor, nn

from .._runtime.step.saved import SavedAssembly, as_saved_weight, unpack
from .._tensor.sharded import ShardedTensor
from .._torch.autograd import running_node
from .._torch.modules import never_compiled
from .packing import is_from_bitsandbytes

_RUNNING = "_fsdp_running_weight"
_MOST_NODES_AFTER = 3
"""A layer may cast and reshape the product before it returns it."""


def is_stashing(module: nn.Module) -> bool:
    return is_from_bitsandbytes(module, "Linear4bit", "Linear8bitLt")


def show_weight(module: Any) -> None:
    """Gives the weight back its tensors, which the 8-bit layer moves into its state in its first forward."""
    state = getattr(module, "state", None)
    if state is not None and state.CB is not None and getattr(module.weight, "CB", True) is None:
        module.weight.CB, module.weight.SCB = state.CB, state.SCB


def let_go(module: Any) -> None:
    """Drop what the layer keeps of a weight that is sharded."""
    if isinstance(module.weight, ShardedTensor):
        _clear(vars(module).get("state"))
        if "quant_state" in vars(module):
            module.quant_state = None


def watch(module: Any) -> None:
    let_go(module)
    module.support_avx512bf16_for_cpu = False  # Each evaluation would repack the gathered weight.
    if _RUNNING not in vars(module):
        vars(module)[_RUNNING] = None
        module.register_forward_pre_hook(_before)
        module.register_forward_hook(_after, always_call=True)


def _clear(state: Any) -> None:
    if state is not None:
        state.CB = state.SCB = None


@never_compiled
def _before(module: nn.Module, args: Any) -> None:
    vars(module)[_RUNNING] = module.weight


@never_compiled
def _after(module: Any, args: Any, output: Any) -> None:
    weight, state = vars(module)[_RUNNING], vars(module).get("state")
    vars(module)[_RUNNING] = None
    if weight is None or not isinstance(saved := as_saved_weight(weight), SavedAssembly):
        return
    if state is not None and state.CB is not None:
        vars(weight).update(CB=state.CB, SCB=state.SCB)
        _clear(state)
    node: Any = output.grad_fn if isinstance(output, Tensor) else None
    for _ in range(_MOST_NODES_AFTER):
        if node is not None and not hasattr(node, "state"):
            node = node.next_functions[0][0] if len(node.next_functions) == 1 else None
    if getattr(node, "state", None) is (weight.quant_state if state is None else state):
        _lend_in_backward(node, saved, four_bits=state is None)


def _lend_in_backward(node: Any, saved: SavedAssembly, *, four_bits: bool) -> None:
    """Gives `node` its weight only while it runs.

    The hooks ask for the running node, since holding it would keep it alive.
    """

    def put(context: Any, weight: Any) -> None:
        if four_bits:
            context.tensors = None, None if weight is None else weight.view(-1, 1)
            context.state = None if weight is None else weight.quant_state
        else:
            context.state.CB, context.state.SCB = (None, None) if weight is None else (weight.CB, weight.SCB)

    put(node, None)
    node.register_prehook(lambda _: put(running_node(), unpack(saved)))
    node.register_hook(lambda *_: put(running_node(), None))
