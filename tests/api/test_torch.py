"""The ops as torch sees them: opcheck, torch.compile, streams and memory."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.places import batch, layer
from vllm_rdna_moe import fused_experts, moe_gptq_gemm_rdna2, moe_w4a8_gemm_rdna2, pack_experts, reference
from vllm_rdna_moe.runtime import emulation

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
both_gemms = pytest.mark.parametrize("op", [moe_gptq_gemm_rdna2, moe_w4a8_gemm_rdna2], ids=["w4a16", "w4a8"])


class Recorder(TorchDispatchMode):
    """Finds the custom op behind a public function, and the arguments that it is given."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "rdna_moe":
            self.call = op, args, kwargs
        return op(*args, **kwargs or {})


def opcheck(function, *args, **kwargs):
    with Recorder() as recorder:
        function(*args, **kwargs)
    assert set(torch.library.opcheck(*recorder.call).values()) == {"SUCCESS"}


def moved(arguments, device):
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()}


def backend(device):
    return "inductor" if device == "cuda" else "aot_eager"  # On a CPU, Inductor needs a system compiler.


@devices
@pytest.mark.parametrize("tokens", [3, 40])
def test_opcheck_of_the_layer(device, tokens):
    x, *routing = (tensor.to(device) for tensor in batch(tokens))
    opcheck(fused_experts, x, pack_experts(**layer().to(device).arguments()), *routing)


@devices
@both_gemms
def test_opcheck_of_the_gemms(device, op, gemm_arguments):
    opcheck(op, **moved(gemm_arguments, device))


@devices
def test_one_compiled_graph_serves_decode_and_prefill(device):
    experts = pack_experts(**layer().to(device).arguments())

    def block(x, topk_weights, topk_ids):
        return 2 * fused_experts(x, experts, topk_weights, topk_ids)

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend(device))
    for stance, tokens in (("default", 40), ("fail_on_recompile", 3)):
        inputs = [tensor.to(device) for tensor in batch(tokens)]
        with torch.compiler.set_stance(stance), emulation() as launches:
            y = compiled(*inputs)
        assert torch.equal(y, block(*inputs))
    assert device == "cuda" or [launch.kernel.name for launch in launches] == ["gate_up_decode", "down_decode"]


@devices
@both_gemms
def test_a_compiled_gemm_writes_its_output(device, op, gemm_arguments):
    arguments = moved(gemm_arguments, device)
    c = torch.zeros_like(arguments["c"])
    torch.compile(lambda: op(**arguments | {"c": c}), fullgraph=True, backend=backend(device))()
    op(**arguments)
    assert c.any()
    assert torch.equal(c, arguments["c"])


@devices
@pytest.mark.parametrize("tokens", [3, 40])
def test_inputs_are_never_written(device, tokens):
    experts = pack_experts(**layer().to(device).arguments())
    x, *routing = (tensor.to(device) for tensor in batch(tokens))
    inputs = [x, *routing, experts.w13, experts.w2]
    before = [tensor.clone() for tensor in inputs]
    for fp32_accum in (True, False):
        fused_experts(x, experts, *routing, fp32_accum=fp32_accum)
    assert all(map(torch.equal, inputs, before))


def test_parameters_that_require_gradients_are_taken():
    weights, (x, topk_weights, topk_ids) = layer(), batch(3)
    arguments = weights.arguments() | {"w2_scales": torch.nn.Parameter(weights.w2_scales)}
    y = fused_experts(x.clone().requires_grad_(), pack_experts(**arguments), topk_weights, topk_ids)
    assert reference.row_errors(y.detach(), reference.experts(x, weights, topk_weights, topk_ids)).max() <= 1e-3


@pytest.mark.gpu
def test_launches_wait_their_turn_on_the_current_stream():
    experts = pack_experts(**layer().to("cuda").arguments())
    x, *routing = (tensor.cuda() for tensor in batch(40))
    expected, late = fused_experts(x, experts, *routing), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        y = fused_experts(late.copy_(x), experts, *routing)
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


@pytest.mark.gpu
@both_gemms
def test_a_captured_gemm_follows_its_inputs(op, gemm_arguments):
    arguments, graph = moved(gemm_arguments | {"output_topk": 2}, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        op(**arguments)
    arguments["a"].normal_()
    graph.replay()
    c = torch.zeros_like(arguments["c"])
    op(**arguments | {"c": c})
    assert c.any()
    assert torch.equal(c, arguments["c"])


@pytest.mark.gpu
def test_a_thousand_calls_of_varying_size_keep_no_memory():
    experts = pack_experts(**layer().to("cuda").arguments())
    x, topk_weights, topk_ids = (tensor.cuda() for tensor in batch(4096))
    held, sizes = torch.cuda.memory_allocated(), random.Random(0)
    for _ in range(1000):
        tokens = round(2 ** sizes.uniform(0, 12))
        fused_experts(x[:tokens], experts, topk_weights[:tokens], topk_ids[:tokens])
    assert torch.cuda.memory_allocated() == held
