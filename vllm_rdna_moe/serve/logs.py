"""What a server's log says of how far it has come, and of why it failed."""

import re
from pathlib import Path

OURS = "rdna_moe: "
"""What the plugin begins its lines and its errors with."""
_REPORT = "send us this log and `rdna-moe doctor --json`"
# The process that prints one of these is gone, and leaves no Python error. vLLM's other processes may wait for it.
_FATAL = {
    r"LLVM ERROR: .+": f"a compiler aborted while building a kernel; {_REPORT}",
    r"Memory access fault by GPU.+|HSA_STATUS_ERROR_\w*(?:EXCEPTION|VIOLATION|ILLEGAL).*": (
        "a kernel faulted on the card; `rdna-moe report` checks each of ours"
    ),
}
_ADVICE = {
    "invalid device function|kernel image|hipErrorNoBinaryForGpu": "a library has no code for this card; run "
    "`rdna-moe doctor`",
    "Free memory on device": "another program holds the card's memory; stop it, or lower --gpu-memory-utilization",
}
# Beginnings of lines, with what the server does next.
_STAGES = {
    r"Starting to load model|Loading model from scratch": "fetching and loading the weights",
    r"Loading safetensors checkpoint shards:.*?(\d+/\d+)": "loading the weights, file {}",
    r"Loading weights took": "packing the weights, and compiling and checking our kernels",
    r"rdna_moe: ((?:compil|pack|tun|warm)[^\r\n\x1b]{1,100})": "{}",
    r"Model loading took": "compiling vLLM's kernels in a trial step",
    r"Dynamo bytecode transform time": "compiling the model with torch.compile",
    r"Capturing CUDA graphs.*?(\d+/\d+)": "capturing graphs, {}",
    r"init engine \(profile": "starting the API",
}


def fatal(text: str) -> str | None:
    """Describe an abort from which the server will not recover, if its log shows one."""
    for pattern, meaning in _FATAL.items():
        if found := re.search(pattern, text):
            return f"{found[0].strip()[:200]}: {meaning}"
    return None


def cause(text: str) -> str:
    """Quote the likeliest cause of a failure. vLLM's last error only says that an earlier one happened."""
    if aborted := fatal(text):
        return aborted
    errors = [
        error
        for error in re.findall(r"\b\w*(?:Error|Exception|error|OutOfResources): .+", text)
        if not re.search("root cause|initialization failed|EngineDead", error)
    ]
    last = (errors or text.strip().splitlines() or [""])[-1][:300]
    return ": ".join([last, *(meaning for pattern, meaning in _ADVICE.items() if re.search(pattern, last))])


def failure_in(log: Path) -> str:
    return f"{cause(log.read_text(errors='replace')) or 'no output'} (see {log})"


def stage(text: str) -> str:
    """Say what a server that is starting is doing."""
    seen = [(found.start(), doing, found) for pattern, doing in _STAGES.items() for found in re.finditer(pattern, text)]
    if not seen:
        return "loading vLLM"
    _, doing, found = max(seen, key=lambda each: each[0])
    return doing.format(*found.groups())
