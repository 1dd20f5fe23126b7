"""The language model that all jobs train: a Llama, whose feed-forward layers may be mixtures of experts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .device import DEVICE
from .jobs import Job, Shape

HEAD = 128


class ModelledAttention(torch.autograd.Function):
    """Costs what a fused causal kernel does."""

    @staticmethod
    def forward(ctx, q, k, v):
        out = torch.empty_like(q)
        ctx.save_for_backward(q, k, v, out)
        torch.ops.model.attend(2.0 * len(q) * q.numel())
        return out

    @staticmethod
    def backward(ctx, grad):
        torch.ops.model.attend(5.0 * len(grad) * grad.numel())
        return tuple(map(torch.empty_like, ctx.saved_tensors[:3]))


def real_attention(*inputs: Tensor) -> Tensor:
    q, k, v = (t.view(1, len(t), -1, HEAD).transpose(1, 2) for t in inputs)
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2).reshape_as(inputs[0])


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype) * self.weight


class Projection(nn.Linear):
    def __init__(self, inputs: int, outputs: int, rank: int = 0) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.lora = nn.Sequential(Projection(inputs, rank), Projection(rank, outputs)) if rank else None

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.lora(x) if self.lora else super().forward(x)


class Experts(nn.Module):
    """Their weights are stacked. The device computes no values, so each expert gets as many tokens."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.active, self.router = shape.active, Projection(shape.width, shape.experts)
        self.gate = nn.Parameter(torch.empty(shape.experts, shape.width, shape.hidden))
        self.up = nn.Parameter(torch.empty(shape.experts, shape.width, shape.hidden))
        self.down = nn.Parameter(torch.empty(shape.experts, shape.hidden, shape.width))

    def forward(self, x: Tensor) -> Tensor:
        scores, chosen = self.router(x).float().softmax(-1).topk(self.active)
        order = chosen.flatten().argsort()
        tokens = order // self.active
        routed = x.index_select(0, tokens).view(len(self.gate), -1, x.shape[1])
        results = (F.silu(routed.bmm(self.gate)) * routed.bmm(self.up)).bmm(self.down).flatten(0, 1)
        weights = scores.flatten().index_select(0, order).to(x.dtype)
        return torch.zeros_like(x).index_add_(0, tokens, results * weights[:, None])


class Block(nn.Module):
    def __init__(self, job: Job, recompute: bool, device: str) -> None:
        super().__init__()
        shape, rank, self.recompute = job.shape, job.lora_rank, recompute
        width, queries = shape.width, shape.queries or shape.width
        self.attend = ModelledAttention.apply if device == DEVICE else real_attention
        self.norm1, self.norm2 = Norm(width), Norm(width)
        self.q = Projection(width, queries, rank)
        self.k = Projection(width, shape.keys, rank)
        self.v = Projection(width, shape.keys, rank)
        self.o = Projection(queries, width, rank)
        self.mixture = bool(shape.experts)
        if self.mixture:
            self.experts = Experts(shape)
        else:
            self.gate = Projection(width, shape.hidden, rank)
            self.up = Projection(width, shape.hidden, rank)
            self.down = Projection(shape.hidden, width, rank)

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self.compute, x, use_reentrant=False) if self.recompute else self.compute(x)

    def compute(self, x: Tensor) -> Tensor:
        y = self.norm1(x)
        # This stands for the rotary embedding.
        q, k = ((t.float() * 0.5).to(t.dtype) for t in (self.q(y), self.k(y)))
        x = x + self.o(self.attend(q, k, self.v(y)))
        y = self.norm2(x)
        return x + (self.experts(y) if self.mixture else self.down(F.silu(self.gate(y)) * self.up(y)))


class Decoder(nn.Module):
    def __init__(self, job: Job, device: str) -> None:
        super().__init__()
        shape, every, self.loss_chunk = job.shape, job.recompute_every, job.loss_chunk
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(
            Block(job, every > 0 and i % every == 0, device) for i in range(shape.layers)
        )
        self.norm, self.head = Norm(shape.width), Projection(shape.width, shape.vocabulary)
        for name, param in self.named_parameters():
            param.requires_grad = not job.lora_rank or "lora" in name

    def forward(self, tokens: Tensor) -> Tensor:
        """The logits, or with a chunked loss that loss."""
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        if not self.loss_chunk:
            return self.head(self.norm(x))
        chunks = zip(self.norm(x).split(self.loss_chunk), tokens.split(self.loss_chunk), strict=True)
        losses = [checkpoint(_summed_loss, *chunk, self.head.weight, use_reentrant=False) for chunk in chunks]
        return torch.stack(losses).sum() / len(tokens)


def _summed_loss(hidden: Tensor, targets: Tensor, head: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, head).float(), targets, reduction="sum")
