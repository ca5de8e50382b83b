"""A layer's counts as text."""

from typing import Any

from .layer import Layer
from .tables import table

_FIGURES = {
    "launches": ("d", ""),
    "workgroups_with_work": (",d", "the fewest in a launch that reads weights"),
    "valu_per_weight": (".2f", "vector instructions x 32 lanes / weights of the routed pairs"),
    "valu_per_touched_weight": (".2f", "the same / weights of the experts touched"),
    "dot_share": (".3f", "dots that the unpadded problem needs / vector instructions"),
    "dots_per_lds": (".1f", "dots / LDS instructions"),
    "wmma_padding": (".3f", "share of WMMAs that the unpadded problem does not need"),
    "valu_per_useful_wmma": (".2f", "vector instructions / WMMAs that it needs"),
    "weight_reads": (".3f", "weight bytes loaded / checkpoint bytes of the experts touched"),
    "wide_load_share": (".3f", "share of those bytes that came 16 a lane"),
    "wide_load_line_use": (".3f", "1 if these loads take whole 128-byte lines"),
    "main_loop_bank_conflicts": (",d", "LDS cycles lost in the loops that multiply"),
    "vgprs": ("d", "the most in a launch"),
    "waves_per_simd": ("g", "the fewest in a launch that reads weights"),
    "spills": ("d", ""),
    "scratch_bytes": (",d", ""),
    "row_error": (".1e", "the worst of a sample of rows, against fp64"),
    "v620_lower_bound_us": (",.1f", "a bound from published rates, not a time"),
}
_COLUMNS = {
    "workgroups": ("workgroups", ",d"),
    "workgroups_with_work": ("with work", ",d"),
    "threads": ("threads", "d"),
    "vgprs": ("VGPRs", "d"),
    "lds_bytes": ("LDS bytes", ",d"),
    "waves_per_simd": ("waves", "g"),
    "valu": ("vector", ",d"),
    "dots": ("dots", ",d"),
    "wmma": ("WMMA", ",d"),
    "lds": ("LDS", ",d"),
    "bank_conflicts": ("conflicts", ",d"),
    "v620_bound_us": ("bound us", ",.1f"),
    "v620_bound_by": ("set by", "s"),
}


def render(counted: dict[str, Any]) -> str:
    tokens = f"{counted['tokens']:,} token{'s' * (counted['tokens'] > 1)}"
    heading = (
        f"Counted on the emulator as {counted['target']}, not timed\n"
        f"{counted['layer']['model']} ({Layer(**counted['layer']).format}): {counted['kernels']}, "
        f"{counted['epilogue']} epilogue{', as two single GEMMs' if counted['gemm_ops'] else ''}\n"
        f"{tokens}, {counted['routing']} routing: {counted['pairs']:,} pairs on {counted['experts_touched']} experts"
    )
    figures = [
        f"{key:<25}{format(counted[key], style):>12}  {meaning}".rstrip()
        for key, (style, meaning) in _FIGURES.items()
        if counted[key] is not None
    ]
    launches = counted["per_launch"]
    columns = {key: column for key, column in _COLUMNS.items() if any(launch[key] for launch in launches)}
    rows = [
        [
            launch["kernel"],
            *("-" if launch[key] is None else format(launch[key], style) for key, (_, style) in columns.items()),
        ]
        for launch in launches
    ]
    breakdown = table(["launch", *(title for title, _ in columns.values())], rows)
    return "\n\n".join([heading, "\n".join(figures), breakdown])
