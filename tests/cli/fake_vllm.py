"""A stand-in for the `vllm` command that starts at once, and misbehaves as the FAKE_ variables say.

It notes every process in FAKE_JOURNAL. A token takes 10 ms on our kernels and 20 on stock's, give or take 1%.
"""

import json
import os
import random
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from vllm_rdna_moe.plugin import decisions
from vllm_rdna_moe.settings import snapshot

ARM = "stock" if not snapshot().kernels_on("rdna2") else "fp32" if snapshot().fp32_accum else "cas"
JOURNAL = Path(os.environ["FAKE_JOURNAL"])


def record(role, pid, **facts):
    with JOURNAL.open("a") as file:
        print(json.dumps({"role": role, "pid": pid, "arm": ARM, **facts}), file=file)


def entries(role):
    return [entry for entry in map(json.loads, JOURNAL.read_text().splitlines()) if entry["role"] == role]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if os.environ.get("FAKE_MODELS"):  # As llama.cpp lists them.
            return self.answer(json.dumps({"data": [{"id": name} for name in os.environ["FAKE_MODELS"].split()]}))
        self.answer(json.dumps({"data": [{"id": "served", "root": sys.argv[2], "max_model_len": 4096}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/v1/chat/completions":
            events = [json.dumps({"choices": [{"delta": {"content": word}}]}) for word in ("Rayleigh ", "scattering.")]
            events += [] if os.environ.get("FAKE_BREAKS_OFF") else ["[DONE]"]
            return self.answer("".join(f"data: {event}\n\n" for event in events))
        tokens = list(range(body["max_tokens"]))
        if ARM == "cas" and body["prompt"][:3] == "def":
            tokens[2] = random.randrange(10**9)
        self.answer(json.dumps({"choices": [{"token_ids": tokens}]}))

    def answer(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())


def serve():
    record("server", os.getpid(), argv=sys.argv[1:], environment=dict(os.environ))
    if "--port" not in sys.argv:
        return
    # Like vLLM's workers, this one outlives its server. It also ignores SIGTERM and has a process group of its own.
    worker = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 120"], process_group=0)
    record("worker", worker.pid)
    if os.environ.get("FAKE_CANNOT_START") == ARM:
        sys.exit("torch.OutOfMemoryError: HIP out of memory.\nRuntimeError: Engine core initialization failed.")
    if os.environ.get("FAKE_ABORTS") == ARM:  # In a worker, for which the server then waits.
        print("LLVM ERROR: Cannot select: intrinsic %llvm.amdgcn.fdot2.bf16.bf16", flush=True)
        time.sleep(120)
    if os.environ.get("FAKE_COMPILES") == ARM:
        print("INFO rdna_moe: compiling Triton kernel conv (number 3, 9 s so far)", flush=True)
        time.sleep(2)
    print("Model loading took 0.1 seconds", flush=True)
    if ARM != "stock":
        epilogue = os.environ.get("FAKE_EPILOGUE", "fp32" if snapshot().fp32_accum else "CAS")
        weights = "W4A8" if snapshot().int8_activations else "W4A16"
        details = {"weights": weights, "epilogue": epilogue}
        layer = decisions.Decision(family="experts", layer="experts", kind="experts", ours=True, details=details)
        place = "gfx1030 (emulated)" if snapshot().emulate else "gfx1030"
        summary = f"2 layers on {place}: {weights} group 128, {epilogue} epilogue, self-check passed"
        decisions.publish([decisions.Outcome(family="experts", summary=summary, decisions=(layer, layer))])
    HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()


def bench():
    options = dict(word.split("=", 1) for word in sys.argv if "=" in word)
    has_tokenizer = Path(options["--tokenizer"], "tokenizer.json").exists()
    record("bench", os.getpid(), seed=int(options["--seed"]), options=options, has_tokenizer=has_tokenizer)
    number = str(len(entries("bench")))
    if os.environ.get("FAKE_SERVER_DIES_IN_CELL") == number:
        os.kill(entries("server")[-1]["pid"], signal.SIGKILL)
    if number in (os.environ.get("FAKE_SERVER_DIES_IN_CELL"), os.environ.get("FAKE_HANGS_IN_CELL")):
        time.sleep(120)
    requests, tokens = int(options["--num-prompts"]), int(options["--random-output-len"])
    wobble = {"fp32": (1, 1.01, 0.99), "cas": (1.01, 0.99, 1), "stock": (2, 1.99, 2.01)}[ARM]
    gap = 0.01 * wobble[int(options["--seed"]) % 3]
    result = {
        "tokenizer_id": options["--tokenizer"],
        "completed": requests,
        "output_lens": [tokens] * requests,
        "errors": [""] * requests,
        "ttfts": [0.1] * requests,
        "itls": [[gap] * (tokens - 1)] * requests,
        "output_throughput": 1 / gap,
    }
    Path(options["--result-dir"], options["--result-filename"]).write_text(json.dumps(result))


if __name__ == "__main__":
    {"serve": serve, "bench": bench}[sys.argv[1]]()
