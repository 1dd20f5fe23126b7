import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from composable_fsdp._layout import Layout, Member, form_buckets
from composable_fsdp._transport.packing import pack_gradients, unpack_weights
from composable_fsdp._transport.storage import Whole, part_of, parts_of

shapes = st.lists(st.lists(st.integers(0, 7), max_size=3).map(tuple), min_size=1, max_size=5)


@settings(max_examples=200)
@given(shapes, st.integers(1, 9), st.booleans(), st.sampled_from([None, 1, 5, 128]))
def test_packing_into_shards_and_unpacking_gives_each_tensor_back(shapes, ranks, flatten, multiple):
    layout = Layout(shapes, ranks, flatten=flatten, multiple=multiple)
    tensors = [torch.randn(shape) for shape in shapes]
    message, flat = (torch.full((layout.whole_numel,), torch.nan) for _ in range(2))
    pack_gradients(message, [layout], [tensors])
    assert layout.shard_numel % (multiple or 1) == 0
    for rank, shard in enumerate(message.view(ranks, layout.shard_numel)):
        for part, tensor, cut in zip(parts_of(shard, layout, rank), tensors, layout.cuts, strict=True):
            assert torch.equal(part, part_of(tensor, cut, rank))
    assert message.count_nonzero() == layout.numel
    if layout.whole_numel:
        unpack_weights(message, [layout], [flat])
    torch.testing.assert_close(Whole(flat, layout).tensors, tensors, rtol=0, atol=0)


def test_large_parameters_are_alone_and_small_ones_share_by_kind():
    members = [Member((64, 64), 4, "a"), Member((8,), 4, "a"), Member((8,), 4, "b"), Member((8,), 4, "a")]
    assert form_buckets(members, 2, alone_bytes=1024) == [[0], [1, 3], [2]]
    assert form_buckets(members, 2, alone_bytes=1024, most_bytes=16) == [[0], [1], [2], [3]]
