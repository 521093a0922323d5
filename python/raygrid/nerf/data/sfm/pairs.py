"""Chooses which photos to match, so that the work grows with their count and not its square.

Photos are compared by VLAD: Jégou et al., "Aggregating local descriptors into a compact image
representation", CVPR 2010.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

_NEXT_BY_NAME = 4
_MOST_ALIKE = 14
_WORDS = 32
_SAMPLES = 20_000


def choose_pairs(count: int, descriptors: Callable[[int], Tensor]) -> list[tuple[int, int]]:
    """Pairs each photo with the next few by name, and with those that look most like it.

    Args:
        count: the number of photos.
        descriptors: gives a photo's feature descriptors [features, size].
    """
    pairs = {(i, j) for i in range(count) for j in range(i + 1, min(i + 1 + _NEXT_BY_NAME, count))}
    words = _vocabulary(count, descriptors)
    summaries = torch.stack([_summary(descriptors(i), words) for i in range(count)])
    likeness = (summaries @ summaries.T).fill_diagonal_(-2)
    for i, alike in enumerate(likeness.topk(min(_MOST_ALIKE, count - 1)).indices.tolist()):
        pairs |= {(min(i, j), max(i, j)) for j in alike}
    return sorted(pairs)


def _vocabulary(count: int, descriptors: Callable[[int], Tensor]) -> Tensor:
    """A few rounds of k-means on the capture's own features, so that nothing is downloaded."""
    each = max(_SAMPLES // count, 1)
    rows = (descriptors(index) for index in range(count))
    samples = normalize(torch.cat([r[:: len(r) // each + 1].float() for r in rows]), dim=1)
    words = samples[:: len(samples) // _WORDS + 1]
    for _ in range(8 if len(words) else 0):
        nearest = (samples @ words.T).argmax(1)
        words = normalize(words.index_add(0, nearest, samples), dim=1)
    return words


def _summary(features: Tensor, words: Tensor) -> Tensor:
    """VLAD: for each word, the direction in which the features nearest to it lie from it."""
    if len(features) == 0:
        return torch.zeros(words.numel())
    features = normalize(features.float(), dim=1)
    nearest = (features @ words.T).argmax(1)
    residuals = torch.zeros_like(words).index_add(0, nearest, features - words[nearest])
    return normalize(normalize(residuals, dim=1).flatten(), dim=0)
