"""An unpacked copy of packed data, whose in-place changes are passed on to its owner."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class WriteThrough(Tensor):
    """Reports each write into it or into a view of it. Other results are plain tensors."""

    _plain: Tensor
    _on_write: Callable[[], None]

    @classmethod
    def wrap(cls, plain: Tensor, on_write: Callable[[], None]) -> Tensor:
        """`plain` must not be an inference tensor, since those do not count their writes."""
        wrapped = plain.as_subclass(cls)
        wrapped._plain, wrapped._on_write = plain, on_write
        return wrapped

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watched = [(t, t._plain._version) for t in tree_leaves((args, kwargs)) if type(t) is cls]
        args, kwargs = tree_map_only(cls, lambda t: t._plain, (args, kwargs or {}))
        result = func(*args, **kwargs)
        for tensor, version in watched:
            if tensor._plain._version != version:
                tensor._on_write()
        if func in (Tensor.numpy, Tensor.__array__):
            # A write through NumPy could not be seen.
            result.flags.writeable = False

        def rewrapped(found: Tensor) -> Tensor:
            for tensor, _ in watched:
                if torch._C._is_alias_of(found, tensor._plain):  # type: ignore[attr-defined]
                    return cls.wrap(found, tensor._on_write)
            return found

        return tree_map_only(Tensor, rewrapped, result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain.__reduce_ex__(protocol)
