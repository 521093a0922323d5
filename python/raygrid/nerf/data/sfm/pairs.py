"""Chooses which photos to match, so that the work grows with their count and not its square.

Photos are compared by VLAD: Jégou et al., "Aggregating local descriptors into a compact image
representation", CVPR 2010.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.functional import normalize

_NEXT_BY_NAME = 4
_MOST_ALIKE = 14
_WORDS = 32
_SAMPLES = 20_000


def compare_photos(count: int, descriptors: Callable[[int], Tensor]) -> Tensor:
    """[count, count]: how much each photo looks like each other one.

    Args:
        count: the number of photos.
        descriptors: gives a photo's feature descriptors [features, size].
    """
    words = _vocabulary(count, descriptors)
    summaries = torch.stack([_summary(descriptors(i), words) for i in range(count)])
    return (summaries @ summaries.T).fill_diagonal_(-2)


def choose_pairs(
    likeness: Tensor, photos: Iterable[int], breadth: int = 1
) -> list[tuple[int, int]]:
    """Pairs photos with the few on either side by name, and with those that look most like them.

    Args:
        likeness: as `compare_photos` gives it.
        photos: those to find pairs for.
        breadth: multiplies the number of pairs.
    """
    count, reach, pairs = len(likeness), breadth * _NEXT_BY_NAME, set()
    for i in photos:
        alike = likeness[i].topk(min(breadth * _MOST_ALIKE, count - 1)).indices.tolist()
        beside = range(max(i - reach, 0), min(i + reach + 1, count))
        pairs |= {(min(i, j), max(i, j)) for j in (*alike, *beside) if j != i}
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
