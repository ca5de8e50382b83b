"""Runs a launch on one or more CPU threads, and adds up what they counted."""

import ctypes
import math
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from . import core
from .counts import Counts, Traffic
from .decode import Code
from .errors import EmulatorError
from .options import Options, Region

_TRAFFIC_WORDS = ctypes.sizeof(core.Traffic) // 8


def run(name: str, code: Code, launch: core.Launch, regions: Sequence[Region], options: Options) -> Counts:
    """Run every workgroup; the first fault stops them all."""
    workgroups = math.prod(launch.grid)
    serial = options.checked or options.seed is not None
    threads = 1 if serial else min(options.cpu_threads or len(os.sched_getaffinity(0)), workgroups)
    per_instruction = np.zeros((threads, 2, len(code.lines)), np.uint64)
    per_region = np.zeros((threads, len(regions), _TRAFFIC_WORDS), np.uint64)
    tallies = [
        core.Tally(executions.ctypes.data, conflicts.ctypes.data, traffic.ctypes.data, fault_cause=-1)
        for (executions, conflicts), traffic in zip(per_instruction, per_region, strict=True)
    ]

    stop = threading.Event()
    with ThreadPoolExecutor(threads) as pool:
        try:
            others = [pool.submit(_work, launch, tally, stop) for tally in tallies[1:]]
            _work(launch, tallies[0], stop)
            for other in others:
                other.result()
        finally:
            stop.set()
    for tally in tallies:
        if tally.faulted:
            raise EmulatorError(_describe_fault(name, code, tally))

    return Counts(
        regions={region.name: _traffic(words) for region, words in zip(regions, per_region.sum(axis=0), strict=True)},
        workgroups=workgroups,
        cas_attempts=sum(tally.cas_attempts for tally in tallies),
        cas_failures=sum(tally.cas_failures for tally in tallies),
        _source=code.lines,
        _per_instruction=per_instruction.sum(axis=0),
    )


def _work(launch: core.Launch, tally: core.Tally, stop: threading.Event) -> None:
    library = core.library()
    if not (worker := library.emulator_create(launch, tally)):
        raise MemoryError("no memory for the emulator's registers and LDS")
    try:
        while library.emulator_advance(worker) and not stop.is_set():
            pass
    finally:
        library.emulator_destroy(worker)
    if tally.faulted:
        stop.set()


def _describe_fault(name: str, code: Code, tally: core.Tally) -> str:
    place = f"workgroup {tuple(tally.fault_workgroup)}, wave {tally.fault_wave}"
    text = f"{name}: {tally.fault.decode(errors='replace')} ({place})\n  at {code.lines[tally.fault_instruction]}"
    return text + (f"\n  after {code.lines[tally.fault_cause]}" if tally.fault_cause >= 0 else "")


def _traffic(words: np.ndarray) -> Traffic:
    raw = core.Traffic.from_buffer(words.data)
    loads, stores = (
        {width: accesses for width, accesses in enumerate(by_width) if accesses.instructions} if raw.workgroups else {}
        for by_width in raw.by_width
    )
    vector_loads = {width: accesses for width, accesses in loads.items() if width}
    return Traffic(
        bytes_loaded=sum(accesses.bytes for accesses in loads.values()),
        bytes_stored=sum(accesses.bytes for accesses in stores.values()),
        lines_loaded=sum(accesses.lines for accesses in loads.values()),
        lines_stored=sum(accesses.lines for accesses in stores.values()),
        distinct_lines=raw.distinct_lines,
        load_widths={width: accesses.instructions for width, accesses in vector_loads.items()},
        store_widths={width: accesses.instructions for width, accesses in stores.items()},
        bytes_by_width={width: accesses.bytes for width, accesses in vector_loads.items()},
        lines_by_width={width: accesses.lines for width, accesses in vector_loads.items()},
        scalar_loads=raw.by_width[0][0].instructions,
        workgroups=raw.workgroups,
    )
