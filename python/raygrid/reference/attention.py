"""Sparse attention as dense attention under masks: windows, RoPE (Su et al., "RoFormer: Enhanced
Transformer with Rotary Position Embedding", 2021), and QuadTree attention (Tang et al., "QuadTree
Attention for Vision Transformers", 2022)."""

import math
from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor


def window_index(
    grids: Sequence[Sequence[int]], merge: int, window: int
) -> tuple[list[int], list[int]]:
    """The oracle of `raygrid.window_index`, with lists for results.

    Args:
        grids: the frames, height and width, in patches, of each image or video.
        merge: a cell's side, in patches.
        window: a window's side, in cells.
    """
    index: list[int] = []
    starts = [0]
    for frames, height, width in grids:
        shape = frames, height // merge, width // merge
        for frame in len(index) + torch.arange(math.prod(shape)).view(shape):
            for top, left in product(range(0, shape[1], window), range(0, shape[2], window)):
                index += frame[top : top + window, left : left + window].flatten().tolist()
                starts.append(len(index) * merge**2)
    return index, starts


def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The oracle of `raygrid.apply_rotary`, which describes `x`, `cos` and `sin`."""
    low, high = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]


def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
) -> Tensor:
    """The oracle of `raygrid.window_attention`, which describes `q`, `k`, `v`, `cu_seqlens`, `cos`
    and `sin`."""
    if cos is not None and sin is not None:
        q, k = apply_rotary(q, cos, sin), apply_rotary(k, cos, sin)
    window = torch.searchsorted(cu_seqlens, torch.arange(len(q), device=q.device), right=True)
    scores = torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(q.shape[2])
    return torch.einsum(
        "hqk,khd->qhd", scores.where(window[:, None] == window, -math.inf).softmax(2), v
    )


def _listed(table: Tensor, index: Tensor) -> Tensor:
    """[B, N, 1 or F, K, H, D]"""
    index = index[:, :, None] if index.dim() == 4 else index
    batches = torch.arange(len(table), device=table.device).view(-1, 1, 1, 1, 1)
    return table[batches, index, torch.arange(table.shape[2], device=table.device)]


def indexed_scores(query: Tensor, key: Tensor, index: Tensor) -> Tensor:
    """The oracle of `raygrid.indexed_scores`, which describes `query`, `key` and `index`."""
    return (query[:, :, :, None] * _listed(key, index)).sum(-1)


def aggregate_values(score: Tensor, value: Tensor, index: Tensor) -> Tensor:
    """The oracle of `raygrid.aggregate_values`, which describes `score`, `value` and `index`."""
    return (score[..., None] * _listed(value, index)).sum(3)


def _parents(fine: Tensor) -> Tensor:
    """The number of each cell's parent."""
    height, width = fine.shape[2:]
    return (
        torch.arange(height)[:, None] // 2 * ((width + 1) // 2) + torch.arange(width) // 2
    ).flatten()


def quadtree_attention(
    queries: Sequence[Tensor],
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    heads: int,
    topks: Sequence[int],
    weight: Tensor | None = None,
    local: Sequence[Tensor] | None = None,
    key_masks: Sequence[Tensor] | None = None,
) -> Tensor:
    """The oracle of `raygrid.QuadTreeAttention`.

    Args:
        queries: a list of `[B, heads * dim, height, width]`, the finest first. Each level is half
            the size of the one before, rounded up.
        keys: likewise.
        values: likewise.
        heads: the number of heads.
        topks: how many keys a query keeps at each level, from the coarsest.
        weight: `[levels]`, the logits that mix the levels in variant B. Without it, variant A.
        local: maps to add to the levels' messages, the finest first.
        key_masks: each level's `[B, height, width]`, true where valid, the finest first.
    """

    def tokens(x: Tensor) -> Tensor:
        return x.reshape(len(x), heads, x.shape[1] // heads, x.shape[2] * x.shape[3]).mT

    message = kept = probabilities = torch.empty(0)
    for step, level in enumerate(reversed(range(len(queries)))):
        q, k, v = (tokens(maps[level]) for maps in (queries, keys, values))
        above_q, above_k = _parents(queries[level]), _parents(keys[level])
        scores = q @ k.mT / math.sqrt(q.shape[3])
        allowed = (
            kept[:, :, above_q][..., above_k] if step else torch.ones_like(scores, dtype=torch.bool)
        )
        if key_masks is not None:
            allowed = allowed & key_masks[level].flatten(1)[:, None, None]
        raised = (scores - scores.detach().amax(3, keepdim=True)).exp() * allowed
        if weight is None and step:
            totals = raised @ (above_k[:, None] == above_k).to(raised)
            raised = raised * probabilities[:, :, above_q][..., above_k]
        else:
            totals = raised.sum(3, keepdim=True)
        probabilities = raised / totals.where(totals > 0, 1)

        keep = min(topks[step], k.shape[2]) if level else 0
        kept = (
            torch.zeros_like(allowed).scatter(
                3, probabilities.where(allowed, -1).topk(keep).indices, True
            )
            & allowed
        )
        if weight is None:
            own = (probabilities * ~kept) @ v
        else:
            own = weight.softmax(0)[step] * (
                probabilities @ v + (tokens(local[level]) if local else 0)
            )
        message = own + message[:, :, above_q] if step else own
    return message.transpose(1, 2)
