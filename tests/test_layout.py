import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from composable_fsdp._layout import Layout, Member, form_buckets
from composable_fsdp._transport.base import pack_gradients, unpack_weights
from composable_fsdp._transport.storage import Unsharded, local_shards_of, shard_of

shapes = st.lists(st.lists(st.integers(0, 7), max_size=3).map(tuple), min_size=1, max_size=5)


@settings(max_examples=200)
@given(shapes, st.integers(1, 9), st.booleans(), st.sampled_from([None, 1, 5, 128]))
def test_packing_into_shards_and_unpacking_gives_each_tensor_back(shapes, ranks, flatten, multiple):
    layout = Layout(shapes, ranks, flatten=flatten, multiple=multiple)
    tensors = [torch.randn(shape) for shape in shapes]
    message, flat = (torch.full((layout.full_numel,), torch.nan) for _ in range(2))
    pack_gradients(message, [layout], [tensors])
    assert layout.shard_numel % (multiple or 1) == 0
    for rank, shard in enumerate(message.view(ranks, layout.shard_numel)):
        for part, tensor, cut in zip(local_shards_of(shard, layout, rank), tensors, layout.cuts, strict=True):
            assert torch.equal(part, shard_of(tensor, cut, rank))
    assert message.count_nonzero() == layout.numel
    whole = Unsharded(flat, layout)
    if layout.full_numel:
        unpack_weights(message, whole.make_runs(0))
    torch.testing.assert_close(whole.tensors, tensors, rtol=0, atol=0)


@settings(max_examples=100)
@given(shapes, st.integers(1, 5), st.integers(1, 5), st.sampled_from([None, 5]))
def test_each_run_of_a_bucket_is_laid_out_as_it_would_be_alone(shapes, ranks, large, multiple):
    layout = Layout(shapes, ranks, multiple=multiple, large=min(large, len(shapes)))
    tensors, shards = [torch.randn(shape) for shape in shapes], torch.zeros(ranks, layout.shard_numel)
    whole = Unsharded(torch.empty(layout.full_numel), layout)
    for (start, members, alone), run in zip(layout.runs, whole.make_runs(0), strict=False):
        assert start % (multiple or 8) == 0
        if alone.shard_numel:
            pack_gradients(message := torch.empty(alone.full_numel), [alone], [tensors[members]])
            shards[:, start : start + alone.shard_numel] = message.view(ranks, -1)
            unpack_weights(message, [run])
    if len(shapes) > 1:
        torch.testing.assert_close(whole.tensors, tensors, rtol=0, atol=0)
        for rank, shard in enumerate(shards):
            want = [shard_of(tensor, cut, rank) for tensor, cut in zip(tensors, layout.cuts, strict=True)]
            torch.testing.assert_close(local_shards_of(shard, layout, rank), want, rtol=0, atol=0)
            padding = [index for stretch in layout.padding(rank) for index in range(*stretch)]
            assert padding == (shard == 0).nonzero().flatten().tolist()


def test_parameters_of_one_kind_share_a_bucket_up_to_its_size():
    large, small = Member((64, 64), 4, "a"), Member((8,), 4, "a")
    members = [small, large, Member((8,), 4, "b"), large, small]

    def formed(**sizes):
        return form_buckets(members, 2, alone_bytes=1024, **sizes)

    assert formed(bucket_bytes=40_000) == [([1, 3, 0, 4], 2), ([2], 0)]
    assert formed(bucket_bytes=20_000) == [([1, 0, 4], 1), ([2], 0), ([3], 1)]
    assert formed() == [([0, 4], 0), ([1], 1), ([2], 0), ([3], 1)]
    assert formed(most_bytes=16) == [([0], 0), ([1], 1), ([2], 0), ([3], 1), ([4], 0)]
