"""Has the meta device keep for backward what a real device's fused kernels keep.

Left to itself it takes the plain paths, and attention would hold a matrix of sequence length squared.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        shape = (*query.shape[:-1], value.shape[-1])
        # The result lies as the query does, so that putting the heads side by side copies nothing.
        output = torch.empty_like(query) if shape == query.shape else query.new_empty(shape)
        logsumexp = query.new_empty(query.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(output, logsumexp, query, key, value, mask)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = zip(ctx.saved_tensors[2:], ctx.needs_input_grad, strict=True)
        return tuple(torch.empty_like(tensor) if needed else None for tensor, needed in inputs)


@contextlib.contextmanager
def kernels_of_device(*, accelerator: bool) -> Iterator[None]:
    """The kernels are replaced in the dispatcher, which also reaches recomputation and torch's own calls."""
    aten = torch.ops.aten

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        dropout: float = 0.0,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        learns_mask = mask is not None and mask.requires_grad
        on_cpu = not dropout and not learns_mask and query.shape[-1] == value.shape[-1]
        # Shapes that don't go together take the plain path too, which says what is wrong with them.
        if (query.ndim, key.ndim) != (4, 4) or query.shape[1] % key.shape[1] or not (accelerator or on_cpu):
            plain = aten.scaled_dot_product_attention.default.decompose
            return plain(query, key, value, mask, dropout, *args, **kwargs)
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.empty_like(mask, dtype=query.dtype)
        return _Attention.apply(query, key, value, mask)  # type: ignore[no-untyped-call]

    def dropout(tensor: Tensor, p: float, train: bool) -> Any:
        return torch.native_dropout(tensor, p, train)[0] if train and p else tensor

    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl("scaled_dot_product_attention", attention, "AutogradMeta")
            if accelerator:
                library.impl("dropout", dropout, "AutogradMeta")
        yield
    finally:
        del library  # its kernels last as long as it does
