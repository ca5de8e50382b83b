"""The demo's trained model as Q4_K_M, served on the emulator, against llama.cpp on the same file.

It needs llama.cpp's programs on PATH, downloads 2.7 GB, and takes a quarter of an hour on one core: select it with
-m slow. The files, of 3.5 GB, stay in our cache.
"""

import math
import shutil

import pytest

from tests.gguf_files.vocabularies import CHATS, TEXTS
from tests.plugin import summary
from tests.plugin.server import serve
from tools.llama_cpp import demo
from tools.llama_cpp.programs import LlamaCpp
from vllm_rdna_moe.checkpoints.gguf import folder_for
from vllm_rdna_moe.measure.server.quality import read_text
from vllm_rdna_moe.toolchain import cache

pytestmark = [
    pytest.mark.server,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp's programs are not on PATH"),
]
CONTEXT, WINDOWS = 512, 4
TEXT = read_text(None, tokens=CONTEXT * WINDOWS, window=CONTEXT).contents[:40_000]
OPTIONS = (
    *("--max-model-len", "1024", "--max-num-batched-tokens", str(CONTEXT), "--kv-cache-memory-bytes", str(2**28)),
    *("--enforce-eager", "--enable-auto-tool-choice", "--tool-call-parser", "granite"),
)


@pytest.fixture(scope="module")
def llama():
    return LlamaCpp(None)


@pytest.fixture(scope="module")
def file(llama):
    folder = cache.folder() / "granite-3.1-1b-a400m-instruct-gguf"
    folder.mkdir(parents=True, exist_ok=True)
    return demo.provide(llama, folder, "Q4_K_M")


@pytest.fixture(scope="module")
def server(file, tmp_path_factory):
    with serve(file, tmp_path_factory.mktemp("server") / "log", *OPTIONS) as server:
        yield server


def tokenise(server, request):
    response = server.session.post(f"{server.url}/tokenize", json=request, timeout=60)
    assert response.ok, response.text
    return response.json()["tokens"]


def test_token_ids_are_llama_cpps(llama, file, server):
    assert [tokenise(server, {"prompt": text}) for text in TEXTS] == [llama.token_ids(file, text) for text in TEXTS]


def test_chat_prompts_are_llama_cpps(llama, file, server):
    with llama.prompts(file) as render:
        theirs = [llama.token_ids(file, render(chat)) for chat in CHATS]
    assert [tokenise(server, chat) for chat in CHATS] == theirs


def test_perplexity_is_within_a_hundredth_of_llama_cpps(llama, file, server, tmp_path):
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(folder_for(str(file))).encode(TEXT)
    assert tokens == llama.token_ids(file, TEXT)
    scored = []
    for start in range(0, CONTEXT * WINDOWS, CONTEXT):
        window = tokens[start : start + CONTEXT]
        (choice,) = server.complete([window], max_tokens=1, prompt_logprobs=0)
        # llama-perplexity scores what is predicted from the second half of each window.
        scored += [choice["prompt_logprobs"][at][str(window[at])]["logprob"] for at in range(CONTEXT // 2 + 1, CONTEXT)]
        print(f"after {len(scored)} tokens: {math.exp(-sum(scored) / len(scored)):.4f}")
    assert {"experts", "linear", "attention"} <= set(summary.running(server.log))

    (tmp_path / "text.txt").write_text(TEXT)
    theirs = llama.perplexity(file, tmp_path / "text.txt", context=CONTEXT, windows=WINDOWS)
    print(f"llama.cpp {llama.version()}: {theirs:.4f}")
    assert math.exp(-sum(scored) / len(scored)) == pytest.approx(theirs, rel=0.01)
