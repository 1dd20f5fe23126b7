import pytest
import torch

from composable_fsdp._layout import Layout
from composable_fsdp._transport.base import pack_gradients, unpack_weights
from composable_fsdp._transport.storage import Unsharded


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(
    "buckets",
    [[[(96,), (12, 16)], [(192,), (5, 32), (0, 4)]], [[(7,), (), (5, 3)], [(2, 2)]]],
    ids=["by a table", "by columns"],
)
def test_unpacking_undoes_packing(buckets, size):
    layouts = [Layout(shapes, size) for shapes in buckets]
    tensors = [[torch.randn(shape) for shape in shapes] for shapes in buckets]
    flats = [torch.empty(layout.full_numel) for layout in layouts]
    message = torch.empty(sum(flat.numel() for flat in flats))
    pack_gradients(message, layouts, tensors)
    wholes = list(map(Unsharded, flats, layouts))
    unpack_weights(message, [run for whole in wholes for run in whole.make_runs(0)])
    torch.testing.assert_close([whole.tensors for whole in wholes], tensors)
