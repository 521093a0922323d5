"""The interface of QuadTreeAttention (github.com/Tangshitao/QuadTreeAttention)."""

from collections.abc import Sequence
from types import SimpleNamespace

import torch
from torch import Tensor

from raygrid.attention import QuadTreeAttention, aggregate_values, indexed_scores
from raygrid.attention._shapes import match_shapes
from raygrid.attention.indexed import scatter

_TOPKS = (32, 32, 32, 32)


class QTAttA(QuadTreeAttention):
    """Variant A of `QuadTreeAttention`, with upstream's signature.

    Args:
        nhead: the number of heads.
        dim: the channels of each head.
        topks: how many keys a query keeps at each level, from the coarsest.
        use_dropout: ignored, as upstream.
        attention_dropout: ignored, as upstream.
        scale: ignored, as upstream.
    """

    def __init__(
        self,
        nhead: int,
        dim: int,
        topks: Sequence[int] = _TOPKS,
        scale: int | None = None,
        use_dropout: bool = False,
        attention_dropout: float = 0.1,
    ) -> None:
        super().__init__(nhead, dim, topks, "A")
        self.nhead, self.use_dropout = nhead, use_dropout

    def _keep(self, step: int, levels: int) -> int:
        # With one level upstream drops its best keys, and weights have been trained so.
        return self.topks[0] if levels == 1 else super()._keep(step, levels)


class QTAttB(QuadTreeAttention):
    """Variant B of `QuadTreeAttention`, with upstream's signature.

    Args:
        nhead: the number of heads.
        dim: the channels of each head.
        topks: how many keys a query keeps at each level, from the coarsest.
        use_dropout: ignored, as upstream.
        attention_dropout: ignored, as upstream.
        scale: the number of levels.
        lepe: whether to add a depthwise 3 x 3 convolution of each level's values.
    """

    def __init__(
        self,
        nhead: int,
        dim: int,
        scale: int,
        topks: Sequence[int] = _TOPKS,
        use_dropout: bool = False,
        attention_dropout: float = 0.1,
        lepe: bool = False,
    ) -> None:
        if len(topks) < scale - 1:
            raise ValueError(
                f"topks must have a number for each of {scale} levels, not {list(topks)}"
            )
        super().__init__(nhead, dim, [*topks, 1][:scale], "B", lepe)
        self.nhead, self.use_dropout = nhead, use_dropout


def _may_wait(index: Tensor) -> bool:
    return index.is_cuda and not (
        torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing()
    )


def score_computation_op(query: Tensor, key: Tensor, index: Tensor) -> Tensor:
    """`indexed_scores` with a checked index, which gives `[B, N, F, K, H]`.

    Args:
        query: `[B, N, F, H, D]`.
        key: `[B, M, H, D]`.
        index: `[B, N, K, H]`.
    """
    return indexed_scores(query, key, index, _may_wait(index))


def value_aggregation_op(score: Tensor, value: Tensor, index: Tensor) -> Tensor:
    """`aggregate_values` with a checked index, which gives `[B, N, F, H, D]`.

    Args:
        score: `[B, N, F, K, H]`.
        value: `[B, M, H, D]`.
        index: `[B, N, F, K, H]`.
    """
    return aggregate_values(score, value, index, _may_wait(index))


@torch.no_grad()
def score_forward(query: Tensor, key: Tensor, index: Tensor) -> list[Tensor]:
    return [score_computation_op(query, key, index)]


@torch.no_grad()
def score_backward(grad_output: Tensor, query: Tensor, key: Tensor, index: Tensor) -> list[Tensor]:
    match_shapes(
        query=(query, "B N F H D"),
        key=(key, "B M H D"),
        index=(index, "B N K H"),
        grad_output=(grad_output, "B N F K H"),
    )
    by_query = value_aggregation_op(grad_output, key, index)
    return [by_query, scatter(grad_output, query, index[:, :, None], key.shape[1])]


@torch.no_grad()
def value_aggregation_forward(score: Tensor, value: Tensor, index: Tensor, output: Tensor) -> None:
    """Overwrites `output`, which may have the siblings as a dimension of their own."""
    sizes = match_shapes(
        score=(score, "B L K H"), value=(value, "B M H D"), index=(index, "B L K H")
    )
    _check_rows("output", output, sizes)
    output.copy_(value_aggregation_op(score[:, :, None], value, index).view(output.shape))


@torch.no_grad()
def value_aggregation_backward(
    grad_output: Tensor,
    score: Tensor,
    value: Tensor,
    index: Tensor,
    grad_score: Tensor,
    grad_value: Tensor,
) -> None:
    """Adds into its last two arguments."""
    of_scores = {"score": score, "index": index, "grad_score": grad_score}
    sizes = match_shapes(
        **{name: (t, "B L K H") for name, t in of_scores.items()},
        value=(value, "B M H D"),
        grad_value=(grad_value, "B M H D"),
    )
    _check_rows("grad_output", grad_output, sizes)
    rows = grad_output.reshape(sizes["B"], sizes["L"], 1, sizes["H"], sizes["D"])
    by_score = score_computation_op(rows, value, index)[:, :, 0]
    grad_value += scatter(score[:, :, None], rows, index[:, :, None], sizes["M"])
    grad_score += by_score


def _check_rows(name: str, tensor: Tensor, sizes: dict[str, int]) -> None:
    wanted = [sizes[letter] for letter in "BLHD"]
    if list((tensor.flatten(1, 2) if tensor.dim() == 5 else tensor).shape) != wanted:
        raise ValueError(f"{name} must have shape {wanted}, not {list(tensor.shape)}")


score_computation_cuda = SimpleNamespace(score_forward=score_forward, score_backward=score_backward)
value_aggregation_cuda = SimpleNamespace(
    value_aggregation_forward=value_aggregation_forward,
    value_aggregation_backward=value_aggregation_backward,
)
