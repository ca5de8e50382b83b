"""Runs many one-line computations in one kernel, on edge cases and random values, and compares each with numpy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.emulator.harness import compiled, launch

COUNT = 2048
TYPES = {
    **{f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "ui" for bits in (16, 32, 64)},
    "f16": np.dtype("f2"),
    "f32": np.dtype("f4"),
    **{f"{kind}16x2": np.dtype((f"{kind}2", 2)) for kind in "uif"},
}


class Case(NamedTuple):
    types: str
    """The result's type, then those of a, b and c."""
    code: str
    expected: Callable
    ulps: int = 0
    any_zero: bool = False
    """Whether -0 and +0 are both right."""


def _values(name, random):
    dtype = TYPES[name].base
    shape = (COUNT, *TYPES[name].shape)
    bits = random.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        edges = np.array(
            [0, 0.5, 1, 1.5, 2.5, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal], dtype
        )
        edges = np.concatenate([edges, -edges])
        modest = (random.normal(size=shape) * 10.0 ** random.integers(-2, 4, shape)).astype(dtype)
    else:
        limits = np.iinfo(dtype)
        edges = np.array([0, 1, 15, 16, 31, 32, 63, limits.max, limits.min, limits.max // 2 + 1], dtype)
        modest = random.integers(-40, 40, shape).astype(dtype)
    values = np.choose(random.integers(0, 3, shape), [bits, modest, random.choice(edges, shape)])
    return np.where(values != values, np.nan, values).astype(dtype) if dtype.kind == "f" else values


def _statement(index, case, register):
    result, *sources = case.types.split()

    def bits(name):
        return f"u{8 * TYPES[name].itemsize}"

    def holder(name):
        return "u64" if TYPES[name].itemsize == 8 else "u32"

    # An empty asm keeps the compiler from folding a computation into its loads and stores.
    loads = "".join(
        f"{holder(name)} raw_{letter} = in[({index} * 3 + {slot}) * {COUNT} + i];"
        f'asm("" : "+{register}"(raw_{letter}));'
        f"{name} {letter} = AS({name}, {bits(name)}(raw_{letter}));"
        for slot, (letter, name) in enumerate(zip("abc", sources, strict=False))
    )
    store = f'{holder(result)} raw = AS({bits(result)}, r); asm("" : "+v"(raw)); out[{index} * {COUNT} + i] = raw;'
    code = case.code if ";" in case.code else f"r = {case.code};"
    return f"{{ {loads} {result} r; {code} {store} }}"


def run(cases, target, uniform=False):
    """Return each case's inputs and result, and the counts. Uniform inputs let the compiler use the scalar unit."""
    body = "\n".join(_statement(index, case, "s" if uniform else "v") for index, case in enumerate(cases))
    source = f"""KERNEL each(const u64* __restrict in, u64* __restrict out) {{
      const u32 i = {"GROUP" if uniform else "GROUP * 32 + LANE"};
      {body}
    }}"""
    random = np.random.default_rng(0)
    inputs = [[_values(name, random) for name in case.types.split()[1:]] for case in cases]
    # The bytes above a narrow input are not zero, and must not matter.
    slots = random.integers(0, 256, (len(cases), 3, COUNT, 8), np.uint8)
    for case_slots, values in zip(slots, inputs, strict=True):
        for slot, value in zip(case_slots, values, strict=False):
            slot[:, : value.nbytes // COUNT] = value.view(np.uint8).reshape(COUNT, -1)
    out = np.zeros((len(cases), COUNT, 8), np.uint8)
    grid, threads = (COUNT, 1) if uniform else (COUNT // 32, 32)
    counts = launch(compiled(source, target), "each", {"in": slots, "out": out}, grid, threads)
    types = [TYPES[case.types.split()[0]] for case in cases]
    results = [np.frombuffer(raw[:, : dtype.itemsize].tobytes(), dtype) for raw, dtype in zip(out, types, strict=True)]
    return inputs, results, counts


def mismatch(case, inputs, result):
    """Describe the first wrong element, if there is one."""
    with np.errstate(all="ignore"):
        expected = np.asarray(case.expected(*inputs)).astype(result.dtype)
        right = result == expected
        if result.dtype.kind == "f":
            right |= abs(result - expected) <= case.ulps * abs(np.spacing(expected))
            right &= case.any_zero | (np.signbit(result) == np.signbit(expected))
            right |= np.isnan(result) & np.isnan(expected)
    if right.all():
        return None
    i = np.argwhere(~right)[0][0]
    return f"{case.types}: {case.code} of {[value[i] for value in inputs]} gave {result[i]}, not {expected[i]}"


def assert_all_right(cases, target, uniform=False):
    inputs, results, counts = run(cases, target, uniform)
    wrong = list(filter(None, map(mismatch, cases, inputs, results)))
    assert not wrong, "\n".join(wrong)
    return counts


def exactly(function):
    """Apply a function of Python's unbounded integers to each element."""
    return lambda *arrays: np.array(
        [function(*values) % 2**64 for values in zip(*(array.tolist() for array in arrays), strict=True)], np.uint64
    )


def wide(array):
    return np.asarray(array, np.float64)


def fma(a, b, c):
    """Return a * b + c in fp64, made odd where it is inexact, so that rounding it again is right."""
    product, c = wide(a) * b, wide(c)
    total = product + c
    error = (product - (total - (total - product))) + (c - (total - product))
    return np.where((abs(error) > 0) & (total.view(np.int64) % 2 == 0), np.nextafter(total, error * np.inf), total)
