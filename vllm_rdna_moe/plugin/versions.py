"""The vLLM releases that `tools/check_vllm_versions.py` checks."""

TESTED = ("0.35", "0.34", "0.33")


def is_tested(version: str) -> bool:
    """Tell whether a version such as `0.35.1+rocm7` belongs to a checked release."""
    return ".".join(version.split(".")[:2]) in TESTED
