"""Count what the routed layer executes, on the emulator."""

from collections import Counter
from dataclasses import asdict
from typing import Any

import torch

from .. import __version__
from ..emulator.counts import LINE_BYTES
from ..runtime import Launch, emulation
from ..targets import Target
from . import emulated_runs, launch_cost, workload
from .arms import Arm
from .layer import Layer

FORMAT = "rdna-moe cost"
VERSION = 1

_LANES = 32
_WMMA_PRODUCTS = 16 * 16 * 16
_WIDE = 16  # Bytes a lane.


def count(layer: Layer, tokens: int, routing: str, arm: Arm, target: Target, gemm_ops: bool = False) -> dict[str, Any]:
    """Return the counts as their JSON document. Raises WrongOutput if the layer disagrees with the reference."""
    topk_weights, topk_ids = workload.routing(layer, tokens, routing, seed=0)
    x = workload.activations(layer, tokens, torch.device("cpu"))
    run = emulated_runs.two_gemms if gemm_ops else emulated_runs.fused
    with emulation(target.name) as trace:
        row_error, scratch_bytes = run(layer, arm, target, x, topk_weights, topk_ids)

    local = topk_ids[topk_ids < layer.experts]
    pairs, touched = len(local), len(local.unique())
    launches = [launch_cost.of_launch(launch, target) for launch in trace]
    multiplying = [launch for launch in launches if launch.workgroups_with_work is not None]
    valu, dots, wmma, lds = (sum(getattr(one, key) for one in launches) for key in ("valu", "dots", "wmma", "lds"))
    products = pairs * layer.expert_weights
    needed_dots, needed_wmma = products / (4 if arm.int8 else 2) / _LANES, products / _WMMA_PRODUCTS
    bounds = [launch.v620_bound_us for launch in launches if launch.v620_bound_us is not None]
    return {
        "format": FORMAT,
        "version": VERSION,
        "source": f"counted on the emulator by vllm-rdna-moe {__version__}; nothing here is timed",
        "target": target.name,
        "layer": asdict(layer),
        "tokens": tokens,
        "routing": routing,
        "kernels": "W4A8" if arm.int8 else "W4A16",
        "epilogue": "CAS" if arm.cas else "fp32",
        "gemm_ops": gemm_ops,
        "pairs": pairs,
        "experts_touched": touched,
        "row_error": row_error,
        "launches": len(launches),
        "workgroups_with_work": min(launch.workgroups_with_work or 0 for launch in multiplying),
        "valu": valu,
        "valu_per_weight": valu * _LANES / products,
        "valu_per_touched_weight": valu * _LANES / (touched * layer.expert_weights),
        "dot_share": None if wmma else needed_dots / valu,
        "dots_per_lds": dots / lds if lds and not wmma else None,
        "wmma_padding": 1 - needed_wmma / wmma if wmma else None,
        "valu_per_useful_wmma": valu / needed_wmma if wmma else None,
        "weight_reads": sum(launch.weight_bytes_loaded for launch in launches) / (touched * layer.expert_bytes),
        **_weight_loads(trace),
        "bank_conflicts": sum(launch.bank_conflicts for launch in launches),
        "main_loop_bank_conflicts": sum(launch.main_loop_bank_conflicts for launch in launches),
        "vgprs": max(launch.vgprs for launch in launches),
        "waves_per_simd": min(launch.waves_per_simd for launch in multiplying),
        "spills": sum(launch.spills for launch in launches),
        "scratch_bytes": scratch_bytes,
        "v620_lower_bound_us": sum(bounds) if bounds else None,
        "per_launch": [asdict(launch) for launch in launches],
        "opcodes": dict(sum((launch.counts.opcodes for launch in trace), Counter()).most_common()),
    }


def _weight_loads(trace: list[Launch]) -> dict[str, float | None]:
    """Codes should come 16 bytes a lane in whole lines. Scales and zero points are what the narrower loads fetch."""
    weights = [traffic for launch in trace for traffic in launch_cost.weight_traffic(launch)]
    wide_bytes = sum(traffic.bytes_by_width.get(_WIDE, 0) for traffic in weights)
    wide_lines = sum(traffic.lines_by_width.get(_WIDE, 0) for traffic in weights)
    return {
        "wide_load_share": wide_bytes / sum(traffic.bytes_loaded for traffic in weights),
        "wide_load_line_use": wide_bytes / (wide_lines * LINE_BYTES) if wide_lines else None,
    }
