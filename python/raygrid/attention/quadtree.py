"""QuadTree attention (Tang et al., 2022)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from raygrid._core.checks import check_same_device, working_dtype
from raygrid._core.native import refuse_forward_mode
from raygrid.attention._levels import Levels
from raygrid.attention._shapes import common_float, match_shapes

Pyramid = Tensor | Sequence[Tensor]


def _halved(x: Tensor) -> Tensor:
    # Pooling refuses a map with no cells.
    return avg_pool2d(x, 2, ceil_mode=True) if x.numel() else x[:, :, ::2, ::2]


def _completed(name: str, maps: Sequence[Tensor]) -> list[Tensor]:
    """Gives a level that was rounded down the row or column it lacks, from the level before."""
    whole = [maps[0]]
    for level, own in enumerate(maps[1:], 1):
        sides = zip(own.shape[2:], maps[level - 1].shape[2:], whole[-1].shape[2:], strict=True)
        if not all(given // 2 <= side <= (full + 1) // 2 for side, given, full in sides):
            raise ValueError(
                f"{name}[{level}] must be half the size of {name}[{level - 1}], which is "
                f"{list(maps[level - 1].shape[2:])}, but is {list(own.shape[2:])}"
            )
        height, width = own.shape[2:]
        if 2 * height < whole[-1].shape[2] or 2 * width < whole[-1].shape[3]:
            pooled = _halved(whole[-1])
            own = torch.cat(
                [torch.cat([own, pooled[:, :, :height, width:]], 3), pooled[:, :, height:]], 2
            )
        whole.append(own)
    return whole


def _as_mask(name: str, mask: Tensor, finest: Tensor) -> Tensor:
    batches, _, height, width = finest.shape
    if not isinstance(mask, Tensor) or mask.shape not in (
        (batches, height, width),
        (batches, height * width),
    ):
        given = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"{name} must have shape {[batches, height, width]} or be that flattened, not {given}"
        )
    check_same_device(**{"queries": finest, name: mask})
    return mask.reshape(batches, height, width).bool()


class QuadTreeAttention(nn.Module):
    """Attention from coarse to fine: a query looks only at the children of the keys that its parent
    found most probable. The choice of keys has no gradient.

    Args:
        heads, dim: the maps have heads * dim channels, head by head.
        topks: how many keys a query keeps at each level, from the coarsest. Its length is the
            number of levels, and its last entry is not used.
        variant: "B" takes a softmax at each level, and mixes the levels' messages by the softmax of
            the parameter `weight`. "A" shares a kept key's probability out among its children.
        lepe: in variant B, adds a depthwise 3 x 3 convolution of each level's values.

    >>> attention = QuadTreeAttention(heads=2, dim=8, topks=(4, 4))
    >>> x = torch.randn(1, 16, 3, 2)
    >>> attention(x, x, x).shape
    torch.Size([1, 6, 2, 8])
    """

    def __init__(
        self,
        heads: int,
        dim: int,
        topks: Sequence[int] = (16, 8, 8),
        variant: str = "B",
        lepe: bool = False,
    ) -> None:
        super().__init__()
        if heads < 1 or dim < 1:
            raise ValueError(f"heads and dim must be positive, not {heads} and {dim}")
        if len(topks) == 0 or any(keep < 1 for keep in topks[:-1]):
            raise ValueError(f"topks must have a positive number for each level, not {list(topks)}")
        if variant not in ("A", "B"):
            raise ValueError(f"variant must be 'A' or 'B', not {variant!r}")
        if lepe and variant == "A":
            raise ValueError("lepe belongs to variant B")
        self.heads, self.dim, self.topks, self.variant, self.lepe = (
            heads,
            dim,
            list(topks),
            variant,
            lepe,
        )
        channels = heads * dim
        if lepe:
            self.get_vs = nn.ModuleList(
                nn.Conv2d(channels, channels, 3, padding=1, groups=channels) for _ in topks
            )
        if variant == "B":
            self.weight = nn.Parameter(torch.randn(len(topks)))

    def extra_repr(self) -> str:
        return f"heads={self.heads}, dim={self.dim}, topks={self.topks}, variant={self.variant!r}"

    def forward(
        self,
        queries: Pyramid,
        keys: Pyramid,
        values: Pyramid,
        q_mask: Tensor | None = None,
        kv_mask: Tensor | None = None,
    ) -> Tensor:
        """Gives [B, height * width, heads, dim] for the finest queries, row by row.

        Args:
            queries, keys, values: lists of [B, heads * dim, height, width], the finest first, each
                half the size of the one before, rounded either way. Or just the finest, to be
                pooled. The queries' size may differ from the others'.
            q_mask, kv_mask: [B, height, width] of the finest level, true where valid. A coarser
                key is valid if any child is. A query that is masked, or sees no key, gives zero.
        """
        named = {"queries": queries, "keys": keys, "values": values}
        queries, keys, values = self._pyramids(
            {name: self._levels(name, maps) for name, maps in named.items()}
        )
        masks: list[Tensor | None] = [None] * len(keys)
        if kv_mask is not None:
            masks[0] = mask = _as_mask("kv_mask", kv_mask, keys[0])
            for level in range(1, len(keys)):
                masks[level] = mask = _halved(mask[:, None].float())[:, 0] > 0

        levels, real = len(keys), working_dtype(queries[0])
        weights = self.weight.softmax(0, real)[:levels] if self.variant == "B" else None
        taps = self._taps(weights) if self.lepe and weights is not None else None
        keeps, candidates = [], keys[-1].shape[2] * keys[-1].shape[3]
        for step in range(levels):
            keeps.append(min(self._keep(step, levels), candidates))
            candidates = 4 * keeps[-1]
        by_level = reversed(list(zip(queries, keys, values, masks, strict=True)))
        maps = [x for level in by_level for x in level]
        if torch.compiler.is_compiling():
            # Dynamo cannot trace a Function that is given one tensor twice, as in self-attention.
            maps = [x if x is None else x.view_as(x) for x in maps]
        message = Levels.apply(self.heads, tuple(keeps), weights, taps, *maps)
        if q_mask is not None:
            message = message.where(
                _as_mask("q_mask", q_mask, queries[0]).flatten(1)[..., None, None], 0
            )
        output: Tensor = message.to(queries[0].dtype).contiguous()
        return output

    def _keep(self, step: int, levels: int) -> int:
        return self.topks[step] if step < levels - 1 else 0

    def _taps(self, weights: Tensor) -> Tensor:
        """[levels, 10, channels]: each level's kernel and bias, times its weight."""
        layers: list[Any] = list(self.get_vs)[: len(weights)]
        kernels = torch.stack([layer.weight for layer in layers]).flatten(2).mT
        taps = torch.cat([kernels, torch.stack([layer.bias for layer in layers])[:, None]], 1)
        return taps.to(weights.dtype) * weights[:, None, None]

    def _levels(self, name: str, maps: Pyramid) -> list[Tensor]:
        if not isinstance(maps, Tensor):
            return list(maps)
        if maps.dim() != 4 or not maps.is_floating_point():
            raise ValueError(
                f"{name} must be floating-point maps of shape [B, C, height, width], "
                f"not {maps.dtype} of shape {list(maps.shape)}"
            )
        levels = [maps]
        while len(levels) < len(self.topks):
            levels.append(_halved(levels[-1]))
        return levels

    def _pyramids(self, named: dict[str, list[Tensor]]) -> list[list[Tensor]]:
        """Checked, of one dtype, and with every level rounded up."""
        counts = [len(maps) for maps in named.values()]
        if min(counts) != max(counts) or not 0 < counts[0] <= len(self.topks):
            raise ValueError(
                f"queries, keys and values must have equally many levels, up to "
                f"{len(self.topks)}, not {counts}"
            )
        if not self._need_nothing(named):
            named = self._checked_and_completed(named)
        if self.variant == "B":
            check_same_device(queries=named["queries"][0], weight=self.weight)
        refuse_forward_mode(*(own for maps in named.values() for own in maps))
        return list(named.values())

    def _need_nothing(self, named: dict[str, list[Tensor]]) -> bool:
        """The usual case, told quickly: on a GPU the full checks take as long as the kernels."""
        first, keys = named["queries"][0], named["keys"][0]
        if not all(isinstance(x, Tensor) and x.dim() == 4 for x in (first, keys)):
            return False
        batches, channels, kind = first.shape[0], self.heads * self.dim, (first.dtype, first.device)
        for name, maps in named.items():
            height, width = (first if name == "queries" or self.lepe else keys).shape[2:]
            for own in maps:
                if not isinstance(own, Tensor) or (own.dtype, own.device) != kind:
                    return False
                if own.shape != (batches, channels, height, width):
                    return False
                height, width = (height + 1) // 2, (width + 1) // 2
        return first.is_floating_point()

    def _checked_and_completed(self, named: dict[str, list[Tensor]]) -> dict[str, list[Tensor]]:
        patterns = {}
        for name, maps in named.items():
            side = "" if name == "queries" or self.lepe else "key_"
            for level, own in enumerate(maps):
                patterns[f"{name}[{level}]"] = own, f"B C {side}height_{level} {side}width_{level}"
        channels = match_shapes(**patterns)["C"]
        if channels != self.heads * self.dim:
            raise ValueError(
                f"the maps must have {self.heads} x {self.dim} channels, not {channels}"
            )
        dtype = common_float(**{name: own for name, (own, _) in patterns.items()})
        return {
            name: _completed(name, [own.to(dtype) for own in maps]) for name, maps in named.items()
        }
