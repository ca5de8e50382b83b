"""GGUF files that llama.cpp has quantised, served by vLLM, against transformers and against llama.cpp itself."""

import functools
import json
import re

import pytest
import torch

from tests import forking, gguf_files
from tests.checkpoints.gguf_writing import draft_head, without_draft_head
from tests.gguf_files import dequantised
from tests.gguf_files.models import DRAFTED_TOKEN
from tests.plugin import summary
from tests.plugin.server import EMULATED, serve
from tests.plugin.test_serve_gpu import on_gpu
from tools.rehearsal import execute, tiny
from vllm_rdna_moe import settings

pytestmark = pytest.mark.server
SLOW = pytest.mark.slow
FROM_LLAMA_CPP = 0.15
"""Of a logprob. It rounds activations to 8 bits."""
LIKELIEST = 20
PROMPT_LENGTHS = (40, 3)  # The first passes the sliding windows. Together they take the prefill path; then both decode.
IN_FP16 = ("--dtype", "float16")
WORST_MISS = 1.25


class NarrowMiss(AssertionError):
    """In bf16, our largest error is over transformers' own, by no more than `WORST_MISS` times."""


# Both round the same activations to bf16, so either's largest error may be the larger. In fp16 ours is under 0.005.
MISSES_IN_BF16 = ("granitemoe", "qwen3moe", "qwen35moe", "gemma4")
KNOWN_MISS = pytest.mark.xfail(raises=NarrowMiss, strict=True, reason="it strays a little more than transformers does")


@functools.cache
def model_of(name):
    return dequantised.model_and_state(name)[0]


def prompts_of(name):
    return [gguf_files.logprobs(name)[0][:length] for length in PROMPT_LENGTHS]


def assert_right(name, answers, dtype):
    """`answers` holds each prompt, the tokens that followed, and for each of those the likeliest tokens' logprobs."""
    errors, strays, from_llama_cpp = [], [], []
    for prompt, tokens, steps in answers:
        exact, rounded = (
            tiny.logprobs(model_of(name), prompt + tokens[:-1], each)[len(prompt) - 1 :]
            for each in (torch.float32, dtype if dtype == torch.bfloat16 else torch.float32)
        )
        for found, right, strayed in zip(steps, exact, rounded, strict=True):
            assert len(found) >= LIKELIEST
            errors.append(torch.tensor(list(found.values())) - right[list(found)])
            strays.append((strayed - right)[list(found)])
        theirs = torch.tensor(gguf_files.logprobs(name)[1][len(prompt) - 1])
        from_llama_cpp.append(torch.tensor(list(steps[0].values())) - theirs[list(steps[0])])
    error, stray, difference = (float(torch.cat(each).abs().max()) for each in (errors, strays, from_llama_cpp))
    print(f"{name} in {dtype}: {error:.4f} from transformers (itself {stray:.4f}), {difference:.4f} from llama.cpp")
    assert difference <= FROM_LLAMA_CPP
    if not error <= (allowed := max(execute.TOLERANCE, stray)):
        assert dtype == torch.bfloat16 and error <= WORST_MISS * allowed
        raise NarrowMiss(f"{error:.5f}, where {allowed:.5f} is allowed")


def ask(server, name):
    prompts = prompts_of(name)
    choices = server.complete(prompts, max_tokens=3, logprobs=LIKELIEST, return_tokens_as_token_ids=True)

    def by_id(step):
        return {int(token.removeprefix("token_id:")): value for token, value in step.items()}

    return [
        (prompt, choice["token_ids"], list(map(by_id, choice["logprobs"]["top_logprobs"])))
        for prompt, choice in zip(prompts, choices, strict=True)
    ]


def test_vllm_serve_needs_only_the_file(tmp_path):
    name = "granitemoe"
    file = str(gguf_files.path(name))
    with serve(file, tmp_path / "log", *IN_FP16) as server:

        def post(path, request):
            response = server.session.post(server.url + path, json={"model": file} | request, timeout=600)
            assert response.ok, response.text
            return response.json()

        assert [(model["id"], model["root"]) for model in server.get("/v1/models").json()["data"]] == [(file, file)]
        assert_right(name, ask(server, name), torch.half)
        for text, ids in gguf_files.token_ids(name):
            assert post("/tokenize", {"prompt": text})["tokens"] == ids
        request, prompt = min(gguf_files.prompts(name), key=lambda case: len(case[1]))
        chat = post("/v1/chat/completions", request | {"max_tokens": 2, "ignore_eos": True, "return_token_ids": True})
        assert post("/detokenize", {"tokens": chat["prompt_token_ids"]})["prompt"] == prompt
        assert (chat["model"], chat["usage"]["completion_tokens"]) == (file, 2)
        assert f'model_name="{file}"' in server.get("/metrics").text
    assert f"{file} is loaded by vllm-rdna-moe" in server.log and "Attempted to load" not in server.log
    assert [taken.format for taken in summary.taken(server.log)] == ["Q4_K/Q8_0"]
    assert {"experts", "router", "linear"} <= set(summary.running(server.log))
    assert not summary.left(server.log, "linear")


def likeliest(engines, name, **options):
    """Return what `ask` would, from `LLM(...)`, and the log."""
    prompts = prompts_of(name)
    answers = engines.answers(gguf_files.path(name), prompts, checked=False, **options)

    def best(step):
        values, ids = torch.tensor(step).topk(LIKELIEST)
        return dict(zip(ids.tolist(), values.tolist(), strict=True))

    each = zip(prompts, answers.tokens, answers.logprobs, strict=True)
    return [(prompt, tokens[len(prompt) :], list(map(best, steps))) for prompt, tokens, steps in each], answers.log


ON_THE_EMULATED_PLATFORM = [name for name in gguf_files.NAMES if name != "qwen4exp"]
BY_DEFAULT = {("gpt-oss", "float16"), ("glm4moe", "auto")}


def case(name, dtype):
    marks = [] if (name, dtype) in BY_DEFAULT else [SLOW]
    return pytest.param(name, dtype, marks=marks + [KNOWN_MISS] * (dtype == "auto" and name in MISSES_IN_BF16))


@pytest.mark.parametrize(
    ("name", "dtype"), [case(name, dtype) for name in ON_THE_EMULATED_PLATFORM for dtype in ("float16", "auto")]
)
def test_each_architecture(engines, name, dtype):
    answers, log = likeliest(engines, name, dtype=dtype)
    assert ("and the shared expert in the experts' launches" in log) == (name in ("qwen35moe", "glm4moe", "deepseek2"))
    assert "is unpacked" not in log and ("dtype=torch.bfloat16" in log) == (dtype == "auto")
    assert_right(name, answers, torch.bfloat16 if dtype == "auto" else torch.half)


SPLITS = {
    "tensor": {"tensor_parallel_size": 2},
    "expert": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    "pipeline": {"pipeline_parallel_size": 2},
}


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("qwen35moe", "tensor"),  # One KV head, and value heads that are put back in order across the cards.
        *(pytest.param(name, "tensor", marks=SLOW) for name in ("gemma4", "glm4moe", "deepseek2")),
        pytest.param("qwen3moe", "expert", marks=SLOW),
        *(pytest.param(name, "pipeline", marks=SLOW) for name in ("gpt-oss", "gemma4")),
    ],
)
def test_on_two_cards(engines, name, split):
    """vLLM itself cannot build gpt-oss with fewer KV heads than ranks, nor a stage of GLM that has no experts."""
    assert_right(name, likeliest(engines, name, dtype="float16", **SPLITS[split])[0], torch.half)


@SLOW
def test_data_parallel_ranks_split_each_expert_and_their_api_servers_keep_the_name(tmp_path):
    name = "gpt-oss"
    with serve(gguf_files.path(name), tmp_path / "log", *IN_FP16, "--data-parallel-size", "2") as server:
        assert_right(name, ask(server, name), torch.half)
        assert [model["id"] for model in server.get("/v1/models").json()["data"]] == [str(gguf_files.path(name))]


@SLOW
def test_spawned_workers_and_a_chat_template_and_a_tokenizer_from_elsewhere(tmp_path):
    name, variables = "granitemoe", EMULATED | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    others = ("--tokenizer", str(gguf_files.path("qwen3moe")), "--chat-template", "<{{ messages[0].content }}>")
    with serve(gguf_files.path(name), tmp_path / "log", *IN_FP16, *others, variables=variables) as server:
        assert_right(name, ask(server, name), torch.half)
        text, ids = max(gguf_files.token_ids("qwen3moe"), key=lambda case: len(case[1]) < 200 and len(case[1]))
        assert server.session.post(f"{server.url}/tokenize", json={"prompt": text}).json()["tokens"] == ids
        chat = {"messages": [{"role": "user", "content": "a"}], "return_token_strs": True}
        assert "".join(server.session.post(f"{server.url}/tokenize", json=chat).json()["token_strs"]) == "<a>"


def with_the_cache():
    vars(settings.snapshot())["expert_cache"] = settings.CacheSize(50, "%")


def test_under_the_expert_cache_layers_of_different_types_give_the_resident_models_bits(engines):
    resident, _ = likeliest(engines, "qwen3moe", dtype="float16")
    cached, log = likeliest(engines, "qwen3moe", dtype="float16", before=with_the_cache)
    assert_right("qwen3moe", resident, torch.half)
    assert cached == resident and "of experts lie in host memory" in log


def drafted(scratch, model, head):
    """Serve on the mocked card, since vLLM refuses drafts on a CPU. Return each request's tokens, step by step."""
    from tools.rehearsal import engine, run

    server = run.Server("glm4moe.gguf", "ours", [*IN_FP16, "--spec-model", str(head), "--spec-tokens", "2"], without=())
    requests = {"rejected": {"max_tokens": 3}, "accepted": {"max_tokens": 7, "logit_bias": {DRAFTED_TOKEN: 100}}}
    pieces, logprobs = {request: [] for request in requests}, []
    with execute.executing(scratch, server, model) as core:
        for (request, options), prompt in zip(requests.items(), prompts_of("glm4moe"), strict=True):
            engine.add_request(core, request, prompt, temperature=0, logprobs=LIKELIEST, **options)
        while core.scheduler.has_requests():
            for output in engine.step(core):
                pieces[output.request_id].append(output.new_token_ids)
                logprobs += execute._by_token(output.new_logprobs) if output.request_id == "rejected" else []
        assert not [fault for _, faults in core.collective_rpc(execute.launched) for fault in faults]
    return pieces, logprobs


def test_a_head_in_a_file_apart_drafts_and_changes_no_answer(tmp_path):
    name = "glm4moe"
    model = without_draft_head(gguf_files.path(name), tmp_path / "model.gguf")
    head = draft_head(gguf_files.path(name), tmp_path / "head.gguf")
    (pieces, logprobs), log = forking.ON_MOCKED_CARD.call(drafted, tmp_path, model, head)
    assert {request: list(map(len, each)) for request, each in pieces.items()} == {
        "rejected": [1, 1, 1],
        "accepted": [1, 3, 3],
    }
    assert_right(name, [(prompts_of(name)[0], [token for (token,) in pieces["rejected"]], logprobs)], torch.half)
    assert f"Its draft head is {head}" in log and "is unpacked" not in log


MTP = ("--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 2}))
INVARIANT = {settings.BATCH_INVARIANT: "1"}  # On Hopper, vLLM cannot else build GLM's gate without the CuTe DSL.
HYBRID = ("--gdn-prefill-backend", "triton")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "arguments", "variables"),
    [
        pytest.param("granitemoe", IN_FP16, {}, id="granitemoe"),
        pytest.param("glm4moe", (), INVARIANT, id="glm4moe-bf16"),
        pytest.param("qwen3moe", IN_FP16, {}, id="qwen3moe"),
        pytest.param("qwen3moe", IN_FP16, {settings.EXPERT_CACHE: "50%"}, id="qwen3moe-cached"),
        pytest.param("qwen3moe", (*IN_FP16, "--cpu-offload-gb", "1"), {}, id="qwen3moe-offloaded"),
        pytest.param("qwen3moe", IN_FP16, {settings.KERNELS: ""}, id="qwen3moe-default-families"),
        pytest.param("gpt-oss", IN_FP16, {}, id="gpt-oss"),
        pytest.param("gemma4", IN_FP16, INVARIANT, id="gemma4"),
        pytest.param("glm4moe", (*IN_FP16, *MTP), INVARIANT, id="glm4moe-drafts"),
        pytest.param("qwen35moe", (*IN_FP16, *HYBRID, *MTP), {}, id="qwen35moe-drafts"),
    ],
)
def test_on_a_gpu_compiled_and_in_graphs(tmp_path, name, arguments, variables):
    with on_gpu(gguf_files.path(name), tmp_path / "server", *arguments, variables=variables) as server:
        assert_right(name, ask(server, name), torch.half if "float16" in arguments else torch.bfloat16)
        if MTP[0] in arguments:  # These heads always propose token 0.
            server.complete(prompts_of(name), max_tokens=9, logit_bias={0: 100})
            metrics = server.get("/metrics").text
            assert float(re.search(r"^vllm:spec_decode_num_accepted_tokens_total\S* (\S+)", metrics, re.M)[1]) > 0
    is_compiled = name != "qwen35moe"  # vLLM's code for this model has no torch.compile.
    assert bool(re.search(r"torch\.compile .*took", server.log)) == is_compiled, server.log
    assert "Graph capturing finished" in server.log, server.log
    assert {"experts", "linear"} <= set(summary.running(server.log))
