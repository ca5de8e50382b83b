"""The largest layers and calls that the kernels take."""

from .formats import RUN, UNQUANTISED, block_format, named

MAX_EXPERTS = 1024
MAX_TOP_K = 32
"""A token's slots are the lanes of one wave, and the bits of one word."""
MAX_TOKENS = 65_536
MAX_SIZE = 65_536
"""Of the hidden and the intermediate size."""
MAX_MATRIX_WEIGHTS = 2**30
"""hidden x intermediate, so that an offset within one expert fits 32 bits."""
MAX_OUTPUTS = 1_000_000
"""Of a dense layer."""
MULTIPLE = 16
"""Sizes and groups are multiples of this."""


def check_range(what: str, value: int, low: int, high: int) -> None:
    """Raise ValueError, naming `what`, unless low <= value <= high."""
    if not low <= value <= high:
        raise ValueError(f"{what} is {value:,}, but the kernels take {low:,} to {high:,}")


def check_size(what: str, size: int) -> None:
    """Raise ValueError unless a matrix can have `size` rows or columns."""
    check_range(what, size, MULTIPLE, MAX_SIZE)
    if size % MULTIPLE:
        raise ValueError(f"{what} is {size:,}, which is not a multiple of {MULTIPLE}")


def check_group(what: str, group: int) -> None:
    """Raise ValueError unless `group` weights can share a scale."""
    if group != -1 and (group <= 0 or group % MULTIPLE):
        raise ValueError(f"{what} is {group}, but must be -1 or a multiple of {MULTIPLE}")


def check_layer(experts: int, hidden: int, intermediate: int, top_k: int = 1, group: int = -1) -> None:
    """Raise ValueError, naming the cause, for a layer that the kernels cannot take."""
    check_range("the number of experts", experts, 1, MAX_EXPERTS)
    check_size("the hidden size", hidden)
    check_size("the intermediate size", intermediate)
    check_range("hidden x intermediate", hidden * intermediate, 1, MAX_MATRIX_WEIGHTS)
    check_range("top_k", top_k, 1, MAX_TOP_K)
    check_group("the group size", group)


def check_linear(outputs: int, inputs: int, format: str, group: int = -1, *, in_blocks: bool = False) -> None:
    """Raise ValueError, naming the cause, for a dense layer that the kernels cannot take."""
    check_range("the number of outputs", outputs, 1, MAX_OUTPUTS)
    check_range("the number of inputs", inputs, 1, MAX_SIZE)
    multiples = (1, 8)
    if in_blocks:
        multiples = (1, RUN)
        check_range("its size in bytes", block_format(format).file_bytes(outputs * inputs), 1, 2**31)
    elif format not in UNQUANTISED:
        multiples = (8, MULTIPLE)
        check_range("the size of its codes in bytes", outputs * inputs * named(format).bits // 8, 1, 2**31)
        check_group("the group size", group)
    for what, size, multiple in zip(("outputs", "inputs"), (outputs, inputs), multiples, strict=True):
        if size % multiple:
            raise ValueError(f"it has {size:,} {what}, and in {format} the kernels take a multiple of {multiple}")
