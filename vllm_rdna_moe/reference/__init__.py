"""Answers in plain fp64, and the seeded layers that they are asked of. It shares no code with the kernels' side.

It is what the kernels are checked against, and never stands in for one.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .errors import row_errors, tolerance
    from .matrices import DenseWeights, Matrix, dequantize, linear, values
    from .moe import Stacks, Weights, experts, route, shared_expert

_MODULES = {
    "errors": ("row_errors", "tolerance"),
    "matrices": ("DenseWeights", "Matrix", "dequantize", "linear", "values"),
    "moe": ("Stacks", "Weights", "experts", "route", "shared_expert"),
}
__all__ = [
    "DenseWeights",
    "Matrix",
    "Stacks",
    "Weights",
    "dequantize",
    "experts",
    "linear",
    "route",
    "row_errors",
    "shared_expert",
    "tolerance",
    "values",
]


def __getattr__(name: str) -> Any:
    """Import torch only on use, so that `rdna-moe` starts at once."""
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
