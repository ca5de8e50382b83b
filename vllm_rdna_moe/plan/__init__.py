"""Pure functions from a layer's shape, a call's size and a target to launches. Nothing here touches a device."""

from .gemm import GemmCall, plan_gemm
from .launches import Launch, Plan
from .layer import plan, plan_variant, variants
from .problem import Call, Mode
from .tiles import choose, tokens_per_pass
from .variant import Decode, Variant

__all__ = [
    "Call",
    "Decode",
    "GemmCall",
    "Launch",
    "Mode",
    "Plan",
    "Variant",
    "choose",
    "plan",
    "plan_gemm",
    "plan_variant",
    "tokens_per_pass",
    "variants",
]
