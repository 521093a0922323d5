"""The processes that share a job under torchrun, and what they tell each other."""

import atexit
import functools
import itertools
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from raygrid.nerf.runtime.devices import choose_device
from raygrid.nerf.runtime.errors import RaygridError

T = TypeVar("T")

# One rank may spend hours finding poses while the others wait. A dead one is noticed at once.
_PATIENCE = timedelta(days=2)


@dataclass(frozen=True)
class Ranks:
    """This process's place among those of a job. Without groups, it works alone.

    Every rank must make the same calls in the same order.

    Args:
        device: where this process works.
        rank: its number, from 0.
        count: how many processes the job has.
        host_group: a gloo group for decisions and Python objects, which then never wait for a GPU.
        device_group: the group for tensors on `device`.
    """

    device: torch.device
    rank: int = 0
    count: int = 1
    host_group: "dist.ProcessGroup | None" = None
    device_group: "dist.ProcessGroup | None" = None

    @property
    def joined(self) -> bool:
        """Whether it is in a process group."""
        return self.host_group is not None

    @property
    def is_first(self) -> bool:
        """Whether it is rank 0, which writes the files."""
        return self.rank == 0

    def share(self, items: Sequence[T]) -> list[T]:
        """This rank's `items`. Neighbours go to different ranks, so each sees the whole scene."""
        return list(items[self.rank :: self.count])

    def unshare(self, own: Sequence[T]) -> list[T]:
        """All ranks' `own` items, in the order that `share` took them from."""
        turns = itertools.zip_longest(*self.gather([[item] for item in own]), fillvalue=[])
        return [item for turn in turns for held in turn for item in held]

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`."""
        values = [value] * self.count
        if self.joined:
            dist.all_gather_object(values, value, self.host_group)
        return values

    def collect(self, value: T) -> list[T]:
        """Every rank's `value` on the first, and nothing on the others."""
        values = [value] * self.count if self.is_first else []
        if self.joined:
            dist.gather_object(value, values or None, 0, self.host_group)
        return values

    def greatest(self, value: float) -> float:
        """The greatest `value` of any rank."""
        if not self.joined:
            return value
        values = torch.tensor([value], dtype=torch.float64, device="cpu")
        dist.all_reduce(values, dist.ReduceOp.MAX, self.host_group)
        return float(values)

    def from_rank(self, source: int, compute: Callable[[], T]) -> T:
        """Calls `compute` on the rank `source`. All get the result, or the error."""
        if not self.joined:
            return compute()
        box: list[Any] = [None]
        with self.failing_together():
            if self.rank == source:
                box[0] = compute()
        dist.broadcast_object_list(box, source, self.host_group)
        result: T = box[0]
        return result

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error on one rank is raised on all. The body must not call on the other ranks."""
        try:
            yield
        except Exception as error:
            self.gather(_portable(error))
            raise
        for failure in self.gather(None):
            if failure is not None:
                raise failure

    def reduce_sum(self, tensor: Tensor) -> None:
        """Sums `tensor` in place. With NCCL, this joins the current stream and does not wait."""
        if self.joined:
            dist.all_reduce(tensor, group=self.device_group)

    def copy_from_first(self, tensor: Tensor) -> None:
        """Overwrites `tensor` with the first rank's."""
        if self.joined:
            dist.broadcast(tensor, 0, self.device_group)

    def require_same(self, job: object) -> None:
        """Raises unless every rank gives an equal `job`. Different jobs would corrupt each other,
        or wait for ever."""
        first, *others = self.gather(job)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise RaygridError(
                    f"ranks 0 and {rank} were given different jobs, {first} and {other}; give "
                    "them the same, or pass `distributed=False` for each to work alone"
                )


def join_ranks(device: torch.device | str | None = None, distributed: bool = True) -> Ranks:
    """Joins the other processes, under torchrun or in a process group, and chooses a device.

    Args:
        device: by default, the best one present. Where it has no number, a rank takes the GPU of
            its `LOCAL_RANK`.
        distributed: if false, this process works alone even under torchrun.
    """
    chosen = choose_device(device)
    if not (distributed and dist.is_available() and (dist.is_initialized() or _is_launched())):
        return Ranks(chosen)
    if chosen.type == "cuda":
        if ":" not in str(device) and "LOCAL_RANK" in os.environ:
            chosen = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(chosen)
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=_PATIENCE)
        atexit.register(_leave)
    world = dist.group.WORLD
    ranks = Ranks(chosen, dist.get_rank(), dist.get_world_size(), _group(world, "gloo"))
    on_gpu = chosen.type == "cuda"
    cards = ranks.gather(str(torch.cuda.get_device_properties(chosen).uuid) if on_gpu else None)
    if None in cards and any(cards):
        raise RaygridError(f"rank {cards.index(None)} is on a CPU and others on GPUs; use one kind")
    # NCCL refuses ranks that share a card.
    own_cards = on_gpu and len(set(cards)) == len(cards) and dist.is_nccl_available()
    device_group = _group(world, "nccl" if own_cards else "gloo")
    return Ranks(chosen, ranks.rank, ranks.count, ranks.host_group, device_group)


def launched_rank() -> int:
    """The rank that the launcher gave this process, without joining the others."""
    return int(os.environ["RANK"]) if _is_launched() else 0


def _is_launched() -> bool:
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return False
    # Clusters set these for lone jobs too.
    return os.environ["WORLD_SIZE"] != "1" or "TORCHELASTIC_RUN_ID" in os.environ


@functools.lru_cache(maxsize=2)
def _group(world: object, backend: str) -> "dist.ProcessGroup":
    """One for each backend, for as long as `world` is the default group."""
    group = dist.new_group(backend=backend, timeout=_PATIENCE if backend == "gloo" else None)
    assert isinstance(group, dist.ProcessGroup)
    return group


def _leave() -> None:
    _group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def _portable(error: Exception) -> Exception:
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RaygridError(str(error))
    return copy
