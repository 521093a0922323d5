"""QuadTree attention (Tang et al., "QuadTree Attention for Vision Transformers", 2022)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raygrid._core.checks import check_same_device, working_dtype
from raygrid._core.modules import is_plain
from raygrid._core.native import refuse_forward_mode
from raygrid.attention._levels import Levels
from raygrid.attention._pyramids import completed, mask_pyramid, masked, pooled
from raygrid.attention._shapes import common_float, match_shapes

Pyramid = Tensor | Sequence[Tensor]
# For the queries, keys and values: the name of their mask, and the mask.
_Masks = dict[str, tuple[str, Tensor | None]]


class QuadTreeAttention(nn.Module):
    """Attention from coarse to fine over a pyramid of feature maps.

    A query attends only to the children of the top-k keys of its parent. The choice of keys has no
    gradient.

    Args:
        heads: the number of heads. The maps have `heads * dim` channels, head by head.
        dim: the channels of each head.
        topks: how many keys a query keeps at each level, from the coarsest. Its length is the
            number of levels, and its last entry is not used.
        variant: "B" takes a softmax at each level, and mixes the levels' messages by the softmax of
            the parameter `weight`. "A" divides a kept key's probability among its children.
        lepe: in variant B, whether to add the locally enhanced positional encoding: a depthwise 3 x
            3 convolution of each level's values.

    Examples:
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
        """Attends from the queries to the keys.

        Args:
            queries: a list of `[B, heads * dim, height, width]`, the finest first, each half the
                size of the one before, rounded either way. Or just the finest, which is then pooled
                by averaging its valid cells.
            keys: likewise. Their size may differ from the queries'.
            values: as the keys, and of their size.
            q_mask: `[B, height, width]` of the finest queries, true where valid. A query that is
                masked, or sees no key, gives zero.
            kv_mask: the same for the finest keys and values. A coarser cell is valid if any of its
                children is.

        Returns:
            `[B, height * width, heads, dim]` for the finest queries, row by row.
        """
        named = {"queries": queries, "keys": keys, "values": values}
        of_keys = "kv_mask", kv_mask
        given: _Masks = {"queries": ("q_mask", q_mask), "keys": of_keys, "values": of_keys}
        queries, keys, values = self._pyramids(
            {name: self._levels(name, maps, given) for name, maps in named.items()}, given
        )
        levels, real = len(keys), working_dtype(queries[0])
        masks = mask_pyramid(*of_keys, keys[0], levels)
        q_masks = mask_pyramid(*given["queries"], queries[0], levels)
        queries = [masked(level, mask) for level, mask in zip(queries, q_masks, strict=True)]

        weights = self.weight.softmax(0, real)[:levels] if self.variant == "B" else None
        fuses_lepe = self.lepe and all(is_plain(layer, nn.Conv2d) for layer in self.get_vs)
        taps = self._taps(weights) if fuses_lepe and weights is not None else None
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
        if self.lepe and not fuses_lepe and weights is not None:
            message = message + self._lepe_by_layers(values, masks, weights)
        if q_masks[0] is not None:
            message = message.where(q_masks[0].flatten(1)[..., None, None], 0)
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

    def _lepe_by_layers(
        self, values: Sequence[Tensor], masks: Sequence[Tensor | None], weights: Tensor
    ) -> Tensor:
        """The LePE term from calling the layers, for those that have hooks or adapters."""
        total = weights.new_zeros(())
        for step, level in enumerate(reversed(range(len(values)))):
            shown = masked(values[level], masks[level])
            if step > 0:
                doubled = total.repeat_interleave(2, 2).repeat_interleave(2, 3)
                total = doubled[:, :, : shown.shape[2], : shown.shape[3]]
            local = self.get_vs[step](shown.to(self.weight.dtype))
            total = total + weights[step] * local.to(weights.dtype)
        return torch.unflatten(total.flatten(2).mT, 2, (self.heads, self.dim))

    def _levels(self, name: str, maps: Pyramid, masks: _Masks) -> list[Tensor]:
        if not isinstance(maps, Tensor):
            return list(maps)
        if maps.dim() != 4 or not maps.is_floating_point():
            raise ValueError(
                f"{name} must be floating-point maps of shape [B, C, height, width], "
                f"not {maps.dtype} of shape {list(maps.shape)}"
            )
        levels = [maps]
        for mask in mask_pyramid(*masks[name], maps, len(self.topks))[:-1]:
            levels.append(pooled(levels[-1], mask))
        return levels

    def _pyramids(self, named: dict[str, list[Tensor]], masks: _Masks) -> list[list[Tensor]]:
        """Checked, of one dtype, and with every level rounded up."""
        counts = [len(maps) for maps in named.values()]
        if min(counts) != max(counts) or not 0 < counts[0] <= len(self.topks):
            raise ValueError(
                f"queries, keys and values must have equally many levels, up to "
                f"{len(self.topks)}, not {counts}"
            )
        if not self._need_nothing(named):
            named = self._checked_and_completed(named, masks)
        if self.variant == "B":
            check_same_device(queries=named["queries"][0], weight=self.weight)
        refuse_forward_mode(*(own for maps in named.values() for own in maps))
        return list(named.values())

    def _need_nothing(self, named: dict[str, list[Tensor]]) -> bool:
        """A quick test for the usual case: on a GPU the full checks take as long as the kernels."""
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

    def _checked_and_completed(
        self, named: dict[str, list[Tensor]], masks: _Masks
    ) -> dict[str, list[Tensor]]:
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
            name: completed(
                name,
                [own.to(dtype) for own in maps],
                mask_pyramid(*masks[name], maps[0], len(maps)),
            )
            for name, maps in named.items()
        }
