"""Hyper-connections against fp64, row by row."""

import dataclasses

import pytest
import torch

from tests.kernels.places import GPU, NEWER_IF_SLOW, TRUNCATING, Place
from vllm_rdna_moe import cards, reference
from vllm_rdna_moe.core import self_check
from vllm_rdna_moe.families.hyper_connections import cases
from vllm_rdna_moe.families.hyper_connections.cases import HyperCase, random_weights
from vllm_rdna_moe.families.hyper_connections.op import hyper_connection
from vllm_rdna_moe.families.hyper_connections.plan import HyperShape, plan_hyper_connection
from vllm_rdna_moe.reference import hyper_connections as answers
from vllm_rdna_moe.reference.errors import before_rounding

SMALL = HyperShape(hidden=256, rank=32, dtype="bf16")
SMALL_INT8 = dataclasses.replace(SMALL, int8=True)
SMALL_GGUF = dataclasses.replace(SMALL, down_blocks="q2_k", up_blocks="iq4_nl", injector="fp32")
FLASH_NEXT = HyperShape(hidden=2560, rank=320, dtype="bf16")
EMULATOR = Place("gfx1030")
places = pytest.mark.parametrize("place", [TRUNCATING, GPU[0]])
on_either_path = pytest.mark.parametrize("tokens", [3, 70], ids=["gemv", "gemm"])


def inputs_for(shape, tokens):
    return answers.random_inputs(tokens, shape.hidden, torch.bfloat16 if shape.dtype == "bf16" else torch.float16)


def run(place, shape, inputs, **options):
    weights = random_weights(shape, torch.device(place.device))[1]
    streams, *pending = (None if each is None else each.to(place.device) for each in inputs)
    with place.running():
        return [each.cpu() for each in hyper_connection(streams, weights, *pending, **options)]


def check(place, shape, inputs, **options):
    found = run(place, shape, inputs, **options)
    on_cpu = answers.Inputs(*(None if each is None else each.cpu() for each in inputs))
    expected = answers.hyper_connection(on_cpu, random_weights(shape, torch.device("cpu"))[0])
    assert [each.dtype for each in found] == [inputs.streams.dtype, inputs.streams.dtype, torch.float32]
    for part, wanted in zip(found, expected, strict=True):
        assert reference.row_errors(before_rounding(part, wanted), wanted).max() < answers.TOLERANCE == 2e-3
    return found


@pytest.mark.parametrize("place", [TRUNCATING, *NEWER_IF_SLOW, GPU[0]])
@pytest.mark.parametrize(
    ("shape", "sizes"),
    [(SMALL, (1, 3, 13, 70)), (SMALL_INT8, (1, 13, 260)), (SMALL_GGUF, (1, 13, 260))],
    ids=["bf16", "int8", "gguf"],
)
def test_every_path(place, shape, sizes):
    for tokens in sizes:
        check(place, shape, inputs_for(shape, tokens))


@pytest.mark.parametrize("place", [pytest.param(Place("gfx1030"), marks=pytest.mark.slow), GPU[0]])
@pytest.mark.parametrize(
    "shape",
    [
        FLASH_NEXT,
        dataclasses.replace(FLASH_NEXT, int8=True),
        HyperShape(hidden=384, rank=400, dtype="fp16"),
        HyperShape(hidden=384, rank=400, dtype="fp16", int8=True),
        dataclasses.replace(FLASH_NEXT, down_blocks="q8_0", up_blocks="q8_0", injector="bf16"),
        dataclasses.replace(FLASH_NEXT, down_blocks="iq3_s", up_blocks="iq4_nl", injector="fp32"),
        HyperShape(hidden=384, rank=416, dtype="bf16", down_blocks="q4_k", injector="bf16"),
        HyperShape(hidden=384, rank=416, dtype="bf16", up_blocks="q5_0", injector="fp32"),
    ],
    ids=str,
)
def test_every_variant_of_other_shapes(place, shape):
    self_check.forget()
    with place.running():
        self_check.check(HyperCase(shape=shape), torch.device(place.device))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 24, 64, 65, 2048])
def test_flash_next_at_a_servers_sizes(tokens):
    check(Place(None), FLASH_NEXT, inputs_for(FLASH_NEXT, tokens))


@places
@on_either_path
def test_with_nothing_to_combine_the_streams_stay(place, tokens):
    streams = inputs_for(SMALL, tokens).streams
    assert torch.equal(check(place, SMALL, answers.Inputs(streams))[0], streams)


@places
@on_either_path
def test_streams_of_any_size_as_slices_of_wider_tensors(place, tokens):
    streams, block_output, injection = inputs_for(SMALL, tokens)
    sizes = torch.logspace(-6, 12, tokens).bfloat16()[:, None]
    both = torch.cat([streams, block_output], dim=1) * sizes
    both[1] = 0
    check(place, SMALL, answers.Inputs(*both.to(place.device).split([1024, 256], dim=1), injection.bfloat16()))


@places
@on_either_path
@pytest.mark.parametrize("combines", [True, False])
def test_a_nan_stays_in_its_token(place, tokens, combines):
    inputs = inputs_for(SMALL, tokens)
    inputs = inputs if combines else answers.Inputs(inputs.streams)
    clean = run(place, SMALL, inputs)
    inputs.streams[0, 1] = torch.nan
    found = run(place, SMALL, inputs)
    assert found[1][0].isnan().all() and found[2][0].isnan().all()
    assert all(torch.equal(one[1:], other[1:]) for one, other in zip(found, clean, strict=True))


@places
@pytest.mark.parametrize("shape", [SMALL, SMALL_INT8], ids=["bf16", "int8"])
def test_a_tokens_bits_do_not_depend_on_the_batch_if_that_is_asked_for(place, shape):
    inputs = inputs_for(shape, 70)
    whole = check(place, shape, inputs, batch_invariant=True)
    for some in (slice(69, 70), slice(5, 8), slice(3, 14)):
        part = run(place, shape, answers.Inputs(*(each[some] for each in inputs)), batch_invariant=True)
        assert all(torch.equal(one, other[some]) for one, other in zip(part, whole, strict=True))


@pytest.mark.parametrize("weights", [SMALL, SMALL_INT8, SMALL_GGUF], ids=["bf16", "int8", "gguf"])
def test_a_call_takes_two_launches_at_decode_and_three_at_prefill(weights):
    shape = dataclasses.replace(weights, hidden=FLASH_NEXT.hidden, rank=FLASH_NEXT.rank)
    launches = [len(plan_hyper_connection(shape, tokens, cards.V620).launches) for tokens in (1, 3, 24, 512, 65536)]
    assert launches == [2, 2, 2, 3, 3]


@pytest.mark.parametrize(("wrong", "part"), [("combined", "streams"), ("next_injection", "injection")])
def test_the_self_check_sees_what_the_next_connection_gets(monkeypatch, wrong, part):
    bind = cases.bind

    def elsewhere(*arguments):
        bindings = bind(*arguments)
        return {**bindings, wrong: torch.empty_like(bindings[wrong])}

    case, device = HyperCase(shape=SMALL, batch_invariant=True), torch.device("cpu")
    with EMULATOR.running():
        self_check.check(case, device)
        self_check.forget()
        monkeypatch.setattr(cases, "bind", elsewhere)
        with pytest.raises(self_check.SelfCheckError, match=f"the {part} of a hyper-connection"):
            self_check.check(case, device)


@places
def test_it_is_one_op_under_torch_compile(place):
    inputs = [each.to(place.device) for each in inputs_for(SMALL, 3)]
    weights = random_weights(SMALL, torch.device(place.device))[1]

    def two_connections(streams, block_output, injection):
        streams, block_input, injection = hyper_connection(streams, weights, block_output, injection)
        return hyper_connection(streams, weights, block_input, injection)[1], hyper_connection(streams, weights)[1]

    with place.running():
        compiled = torch.compile(two_connections, backend="aot_eager", fullgraph=True, dynamic=True)(*inputs)
        assert all(map(torch.equal, compiled, two_connections(*inputs)))


@pytest.mark.gpu
@on_either_path
def test_a_graph_replays_it_on_new_inputs(tokens):
    inputs = [each.cuda() for each in inputs_for(SMALL, tokens)]
    weights = random_weights(SMALL, torch.device("cuda"))[1]
    hyper_connection(inputs[0], weights, *inputs[1:])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = hyper_connection(inputs[0], weights, *inputs[1:])
    for _ in range(2):
        inputs[0].mul_(0.25)
        graph.replay()
        assert all(map(torch.equal, replayed, hyper_connection(inputs[0], weights, *inputs[1:])))


def test_bad_input_is_refused_before_any_launch():
    streams, block_output, injection = inputs_for(SMALL, 2)
    connection, weights = random_weights(SMALL, torch.device("cpu"))
    refused = {
        "streams must have shape": (streams[:, :512], weights),
        "norm_weight must be torch.float16": (streams.half(), weights),
        r"up must have shape \[256, 128\]": (streams, weights._replace(up=connection.up)),
        "down is in q8_0, so the injection's rows must lie apart": (streams, weights._replace(down_blocks="q8_0")),
        "injector must have shape": (streams, weights._replace(injector=connection.down[:2])),
        "block_output and injection go together": (streams, weights, block_output),
        "injection must have shape": (streams, weights, block_output, injection[:1]),
    }
    with EMULATOR.running():
        for message, arguments in refused.items():
            with pytest.raises((TypeError, ValueError), match=message):
                hyper_connection(*arguments)
        assert hyper_connection(streams[:0], weights)[1].shape == (0, 256)
    with pytest.raises(ValueError, match="the hidden size is 192, which is not a multiple of 128"):
        HyperShape(hidden=192, rank=32, dtype="bf16")
