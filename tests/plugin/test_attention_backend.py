"""Our backends' parts, called as vLLM calls them on a GPU, with the kernels on the emulator."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from tests.plugin import summary
from vllm_rdna_moe.reference import attention as reference
from vllm_rdna_moe.reference import row_errors

pytest.importorskip("vllm")
LAYER = SimpleNamespace(_k_scale=torch.tensor(0.5), _v_scale=torch.tensor(3.0))


@pytest.fixture(autouse=True)
def building_in_fp16(stock_vllm):
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_default_torch_dtype(torch.float16):
        yield


@pytest.fixture
def stock_calls(monkeypatch):
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

    calls = []
    monkeypatch.setattr(TritonAttentionImpl, "forward", lambda *arguments: calls.append(arguments))
    return calls


def impl(heads=(32, 4, 128), **changes):
    from vllm_rdna_moe.plugin.attention.backend import RdnaAttentionBackend

    given = {"num_heads": heads[0], "num_kv_heads": heads[1], "head_size": heads[2], "scale": heads[2] ** -0.5}
    given |= {"alibi_slopes": None, "sliding_window": None, "kv_cache_dtype": "auto"}
    return RdnaAttentionBackend.get_impl_cls()(**given | changes)


def forward(layer, step, **changes):
    metadata = {"query_start_loc": step.starts, "seq_lens": step.lengths, "block_table": step.block_table}
    metadata |= {"max_query_len": step.most_tokens, "causal": True}
    metadata |= {"mm_prefix_range_tensor": None, "rswa_prefix_lens": None}
    cache = torch.cat([half.view(torch.uint8) for half in (step.keys, step.values)], -1)
    cache = cache if step.keys.itemsize == 1 else cache.view(step.keys.dtype)
    out = torch.empty_like(step.queries)
    layer.forward(LAYER, step.queries, None, None, cache, SimpleNamespace(**metadata | changes), out)
    return out


def test_a_window_sinks_and_a_soft_cap_mean_what_they_do_to_vllm(stock_calls):
    sinks = torch.nn.Parameter(torch.zeros(32), requires_grad=False)
    layer = impl(sliding_window=20, logits_soft_cap=2.0, sinks=sinks)
    sinks.copy_(torch.linspace(-2, 2, 32))  # vLLM loads them after it has built the layer.
    step = reference.random_step([(1, 70), (3, 30)], 32, 4, 128, window=20)
    step = dataclasses.replace(step, sinks=sinks, soft_cap=2.0)
    assert row_errors(forward(layer, step), reference.attention(step)[0]).max() < 2e-3
    assert not stock_calls


def test_an_fp8_cache_has_the_layers_scales_and_16_bit_queries(stock_calls):
    layer = impl((16, 2, 256), kv_cache_dtype="fp8")
    step = reference.random_step([(1, 70)], 16, 2, 256, cache_dtype=torch.float8_e4m3fn)
    step = dataclasses.replace(step, key_scale=LAYER._k_scale, value_scale=LAYER._v_scale)
    assert row_errors(forward(layer, step), reference.attention(step)[0]).max() < 2e-3
    assert not stock_calls and not layer.supports_quant_query_input


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"head_size": 96}, "the head size must be 64, 128, 256 or 512, not 96"),
        ({"logits_soft_cap": 1e6}, "soft_cap must be from 0.001 to 1024, not 1000000.0"),
        ({"alibi_slopes": [0.5] * 32}, "it uses ALiBi"),
        ({"attn_type": "encoder_only"}, "it is an encoder's attention, or reads an encoder's output"),
        ({"sliding_window": 64, "chunk_lookback": 1}, "its window moves in chunks"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "its KV cache is int8_per_token_head"),
    ],
)
def test_a_declined_layer_goes_to_triton_and_is_logged_once(changes, reason, stock_calls, log, monkeypatch):
    from vllm.model_executor.layers.attention import Attention

    from vllm_rdna_moe.plugin import attention, decisions, families

    monkeypatch.setattr(families, "_on", {"attention": attention.HOOK})
    layers = [Attention.__new__(Attention) for _ in range(2)]
    for layer in layers:
        torch.nn.Module.__init__(layer)
        layer.impl, layer.attn_backend = impl(**changes), SimpleNamespace(get_name=lambda: "TRITON_ATTN")
    for decision in families.describe(torch.nn.Sequential(*layers), SimpleNamespace(quantization=None)):
        decisions.log_left(decision)
    assert summary.left(log.text, "attention") == [summary.Left("0", reason, "attention")]
    forward(layers[0].impl, reference.random_step([(1, 5)], 32, 4, 128))
    assert len(stock_calls) == 1


def test_a_step_with_an_image_goes_to_triton_and_is_logged_once(stock_calls, log):
    layer, step = impl(), reference.random_step([(4, 5)], 32, 4, 128)
    for _ in range(2):
        forward(layer, step, mm_prefix_range_tensor=torch.tensor([[[1, 3]]]))
    assert len(stock_calls) == 2 and log.text.count("the tokens of an image see one another") == 1


@pytest.mark.parametrize(
    ("on", "sizes"), [({"attention"}, (96, 32, 64)), (set(), (96, 32, 64)), (set(), (192, 64, 256))]
)
def test_latent_prefill_on_our_kernels_and_in_torch(on, sizes, monkeypatch):
    from vllm_rdna_moe.plugin import families
    from vllm_rdna_moe.plugin.attention import latent
    from vllm_rdna_moe.plugin.attention import layer as attention

    monkeypatch.setattr(families, "_on", dict.fromkeys(on))
    monkeypatch.setattr(latent, "_SCORES_AT_ONCE", 100)
    backend = latent.LatentPrefill(3, 0.1, 512, *sizes, None).clone()
    assert isinstance(backend.rdna_moe, attention.Kernels) == bool(on)
    torch.manual_seed(0)
    q, k, v = (torch.randn(40, 3, size) for size in (sizes[0] + sizes[1], sizes[0] + sizes[1], sizes[2]))
    starts, key_starts = torch.tensor([[0, 23, 40], [0, 7, 38]], dtype=torch.int32)
    step = SimpleNamespace(query_start_loc=starts, max_query_len=23, cu_seq_lens=key_starts)
    backend.prepare_metadata(step)

    for (out, lse), keys, causal in (
        (backend.run_prefill_new_tokens(q, k, v, True), starts, True),
        (backend.run_prefill_context_chunk(step, q, k, v), key_starts, False),
    ):
        for request in range(2):
            own, seen = slice(*starts[request : request + 2]), slice(*keys[request : request + 2])
            scores = torch.einsum("thd,phd->htp", q[own].double(), k[seen].double()) * 0.1
            scores += torch.full_like(scores, -torch.inf).triu(1) if causal else 0
            expected = torch.einsum("htp,phd->thd", scores.softmax(-1), v[seen].double())
            assert row_errors(out[own, :, : sizes[2]], expected).max() < 2e-3
            torch.testing.assert_close(lse[:, own].double(), scores.logsumexp(-1), rtol=0, atol=1e-3)


def test_latent_prefill_in_torch_keeps_a_nan_behind_the_mask():
    from vllm_rdna_moe.plugin.attention.latent import in_torch

    q, k, v = torch.randn(3, 9, 1, 8, generator=torch.Generator().manual_seed(0))
    expected, _ = in_torch(q, k, v, [0, 3, 9], [0, 3, 9], 0.1, causal=True)
    v[6, 0, 2] = expected[6:, 0, 2] = torch.nan
    out, _ = in_torch(q, k, v, [0, 3, 9], [0, 3, 9], 0.1, causal=True)
    torch.testing.assert_close(out, expected, equal_nan=True)
