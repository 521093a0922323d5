"""Whether a fused kernel may stand in for a layer."""

from torch import nn

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def is_plain(layer: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `layer` does only what `kind` does: no adapter, quantisation or hook."""
    return (
        type(layer) is kind
        and type(layer.weight) is nn.Parameter
        and "forward" not in layer.__dict__
        and not any(getattr(layer, name) for name in _HOOKS)
    )
