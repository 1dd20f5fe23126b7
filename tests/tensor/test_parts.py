"""One rank's part is never taken for the whole, wherever it goes."""

import io
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from support.device import here
from support.models import Stack, backward, batch, by_block, loss_of
from support.ranks import on_ranks

from composable_fsdp import RankMismatchError, ShardingError, load_sharded_state_dict
from composable_fsdp.testing import Twins, whole


def first_ranks_file(state):
    torch.save(state, file := io.BytesIO())
    dist.broadcast_object_list(files := [file.getvalue()])
    return torch.load(io.BytesIO(files[0]), weights_only=False, map_location=here())


def _load_the_first_ranks_state_dict():
    twins = Twins(Stack, by_block())
    state = first_ranks_file(twins.model.state_dict())
    with pytest.raises(ShardingError, match="that rank 0 saved"):
        load_sharded_state_dict(twins.model, state)
    with pytest.warns(match="that rank 0 saved") if twins.rank else torch.no_grad():
        twins.model.load_state_dict(state)
    dist.barrier()
    with pytest.raises(RankMismatchError, match=r"On rank 1: .* stem\.weight that rank 0 saved"):
        backward(twins.model)
    twins.assert_same()


def _load_it_while_a_weight_has_an_alias():
    model, aliases = by_block()(Stack()), []
    model.head.register_forward_hook(lambda head, *_: aliases.append(head.weight.detach()))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        backward(model)
        state = first_ranks_file(model.state_dict())
        with pytest.raises(RuntimeError, match=r"On rank 1: .* stem\.weight that rank 0 saved"):
            model.load_state_dict(state)


def test_the_first_ranks_state_dict_is_refused_on_all(ranks):
    """An alias of any model's weights makes the ranks meet in the load itself, so these must be unused."""
    with ranks.fresh(2) as run:
        run(_load_the_first_ranks_state_dict)
        run(_load_it_while_a_weight_has_an_alias)


def _save_a_copy_of_a_weight():
    with pytest.warns(match=r"Only this rank's rows of head\.weight"):
        torch.save(by_block()(Stack()).head.weight.detach().clone(), io.BytesIO())


def test_saving_a_copy_of_a_weight_warns_before_the_first_step_too(ranks):
    with ranks.fresh(2) as run:
        run(_save_a_copy_of_a_weight)


@pytest.mark.parametrize("guarded", [lambda p: p, lambda p: p.detach().cpu(), lambda p: p.grad.clone()])
@on_ranks
def test_saving_a_weight_that_a_dtensor_guard_missed_warns_and_loads_as_no_whole(guarded):
    model = by_block()(Stack())
    backward(model)
    with pytest.warns(match=r"Only this rank's rows of head\.weight"):
        loaded = first_ranks_file(guarded(model.head.weight))
    with pytest.raises(ShardingError, match="one rank's part"):
        torch.zeros(loaded.shape).copy_(loaded)


@pytest.mark.parametrize(
    "take", [np.from_dlpack, torch.from_dlpack, torch.Tensor.data_ptr, torch.utils.dlpack.to_dlpack]
)
@on_ranks
def test_no_pointer_is_handed_out(take):
    in_c = take in (torch.Tensor.data_ptr, torch.utils.dlpack.to_dlpack)
    with pytest.raises(RuntimeError if in_c else ShardingError, match="pointer"):
        take(by_block()(Stack()).head.weight.detach())


@pytest.mark.parametrize("options", [{}, {"flatten_parameters": True}], ids=str)
@on_ranks
def test_safetensors_names_the_call_to_use(options):
    with warnings.catch_warnings(), pytest.raises(ShardingError, match="full_state_dict"):
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")
        safetensors.torch.save(by_block(**options)(Stack()).state_dict())


@on_ranks
def test_a_hook_may_tell_weights_by_their_storage():
    def work(model, rank):
        weights = {param.untyped_storage().data_ptr() for param in model.parameters()}
        assert len(weights) == len(list(model.parameters()))

        def pack(tensor):
            return tensor if tensor.untyped_storage().data_ptr() in weights else tensor.clone()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            loss = loss_of(model(batch()) @ model.blocks[0].up.weight.T)
        loss.backward()

    Twins(Stack, by_block()).train(work)


@on_ranks
def test_a_gradient_converts_to_numpy_and_an_edit_there_is_refused():
    model = by_block()(Stack())
    backward(model)
    grad = model.head.weight.grad
    assert np.array_equal(grad.cpu().numpy(), whole(grad).numpy())
    with pytest.raises(ValueError, match="read-only"):
        grad.numpy(force=True)[0] = 0


@on_ranks
def test_rare_forms_of_operations():
    twins = Twins(Stack, by_block())
    for compute in (
        lambda w: w.any(dim=()),
        lambda w: w.all(dim=()),
        lambda w: torch._foreach_pow(2.0, [w])[0],
    ):
        torch.testing.assert_close(*(whole(compute(model.head.weight.detach())) for model in twins))
