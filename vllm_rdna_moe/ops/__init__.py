"""The torch custom ops: validate, plan, launch."""

from ..plan import Mode
from .gemm import moe_gptq_gemm_rdna2, moe_w4a8_gemm_rdna2
from .layer import fused_experts, run_experts
from .packing import PackedExperts, pack_experts
from .startup import SelfCheckError, layer_kernels, prepare, self_check

__all__ = [
    "Mode",
    "PackedExperts",
    "SelfCheckError",
    "fused_experts",
    "layer_kernels",
    "moe_gptq_gemm_rdna2",
    "moe_w4a8_gemm_rdna2",
    "pack_experts",
    "prepare",
    "run_experts",
    "self_check",
]
