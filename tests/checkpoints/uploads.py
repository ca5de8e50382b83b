"""The headers of real uploads, without their weights.

The keys are from llama.cpp's logs of these files, in public bug reports, and so is each count of tensors. The names and
shapes are those that llama.cpp's loader asks for. Shapes are in llama.cpp's order here, as its logs print them: k comes
first. We found no whole log of Granite or of GLM-4.7-Flash, so their keys are what the converter writes.
"""

from dataclasses import dataclass
from itertools import accumulate

from vllm_rdna_moe.checkpoints.gguf.header import Header, Part, StoredTensor


@dataclass(frozen=True)
class Upload:
    architecture: str
    keys: dict
    tensors: dict
    count: int | None = None

    def header(self, keys=None, tensors=None):
        """Return the header with some changes. None takes a key or a tensor out."""
        keys, shapes = _changed(self.keys, keys), _changed(self.tensors, tensors)
        metadata = {f"{self.architecture}.{key}": value for key, value in keys.items()}
        remote = Part("model.gguf", size=0, modified=None)
        stored = {
            name: StoredTensor("q8_0" if len(shape) > 1 and shape[0] >= 32 else "fp32", shape[::-1], 0, remote, 0)
            for name, shape in shapes.items()
        }
        return Header("model.gguf", {"general.architecture": self.architecture} | metadata, stored)


def _changed(table, changes):
    return {key: value for key, value in (table | (changes or {})).items() if value is not None}


def weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def blocks(indices, tensors):
    return {f"blk.{index}.{name}": shape for index in indices for name, shape in tensors.items()}


def _ends(hidden, vocabulary, tied=False):
    head = {} if tied else weights(output=(hidden, vocabulary))
    return weights(token_embd=(hidden, vocabulary), output_norm=(hidden,)) | head


def _attention(hidden, q, kv):
    return weights(attn_q=(hidden, q), attn_k=(hidden, kv), attn_v=(hidden, kv), attn_output=(q, hidden))


def mlp(hidden, intermediate, suffix="", *experts):
    shapes = {"gate": (hidden, intermediate), "up": (hidden, intermediate), "down": (intermediate, hidden)}
    return {f"ffn_{name}{suffix}.weight": (*shape, *experts) for name, shape in shapes.items()}


def _moe(hidden, intermediate, experts):
    return weights(ffn_gate_inp=(hidden, experts)) | mlp(hidden, intermediate, "_exps", experts)


def _norms(size, *names):
    return {f"{name}.weight": (size,) for name in names}


def nextn(hidden):
    norms = _norms(hidden, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
    return norms | {"nextn.eh_proj.weight": (2 * hidden, hidden)}


def _keys(blocks, context, hidden, heads, kv_heads, head_dim, theta, epsilon, experts, top_k):
    return {
        "block_count": blocks,
        "context_length": context,
        "embedding_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "rope.freq_base": theta,
        "attention.layer_norm_rms_epsilon": epsilon,
        "expert_count": experts,
        "expert_used_count": top_k,
    }


QWEN3_30B = Upload(
    "qwen3moe",
    _keys(48, 40960, 2048, heads=32, kv_heads=4, head_dim=128, theta=1e6, epsilon=1e-6, experts=128, top_k=8)
    | {"feed_forward_length": 6144, "expert_feed_forward_length": 768, "expert_shared_feed_forward_length": 0},
    _ends(2048, 151936)
    | blocks(
        range(48),
        _norms(2048, "attn_norm", "ffn_norm")
        | _attention(2048, 4096, 512)
        | _norms(128, "attn_q_norm", "attn_k_norm")
        | _moe(2048, 768, 128),
    ),
    count=579,
)

GRANITE = Upload(
    "granitemoe",
    _keys(24, 131072, 1024, heads=16, kv_heads=8, head_dim=None, theta=1.5e6, epsilon=1e-6, experts=32, top_k=8)
    | {
        "feed_forward_length": 512,
        "vocab_size": 49155,
        "rope.dimension_count": 64,
        "attention.scale": 0.015625,
        "embedding_scale": 12.0,
        "residual_scale": 0.22,
        "logit_scale": 6.0,
    },
    _ends(1024, 49155, tied=True)
    | blocks(range(24), _norms(1024, "attn_norm", "ffn_norm") | _attention(1024, 1024, 512) | _moe(1024, 512, 32)),
)

GPT_OSS_20B = Upload(
    "gpt-oss",
    _keys(24, 131072, 2880, heads=64, kv_heads=8, head_dim=64, theta=150000.0, epsilon=1e-5, experts=32, top_k=4)
    | {
        "feed_forward_length": 2880,
        "attention.sliding_window": 128,
        "expert_feed_forward_length": 2880,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    },
    _ends(2880, 201088)
    | blocks(
        range(24),
        _norms(2880, "attn_norm", "post_attention_norm")
        | _attention(2880, 4096, 512)
        | {"attn_q.bias": (4096,), "attn_k.bias": (512,), "attn_v.bias": (512,), "attn_output.bias": (2880,)}
        | weights(attn_sinks=(64,))
        | _moe(2880, 2880, 32)
        | {"ffn_gate_inp.bias": (32,)}
        | {f"ffn_{name}_exps.bias": (2880, 32) for name in ("gate", "up", "down")},
    ),
    count=459,
)

_GEMMA_SLIDES = [index % 6 != 5 for index in range(30)]
GEMMA_4_26B = Upload(
    "gemma4",
    _keys(30, 262144, 2816, heads=16, kv_heads=None, head_dim=512, theta=1e6, epsilon=1e-6, experts=128, top_k=8)
    | {
        "feed_forward_length": 2112,
        "attention.head_count_kv": [8 if slides else 2 for slides in _GEMMA_SLIDES],
        "rope.freq_base_swa": 10000.0,
        "final_logit_softcapping": 30.0,
        "attention.sliding_window": 1024,
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
        "attention.sliding_window_pattern": _GEMMA_SLIDES,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "expert_feed_forward_length": 704,
        "rope.dimension_count": 512,
        "rope.dimension_count_swa": 256,
    },
    _ends(2816, 262144, tied=True)
    | weights(rope_freqs=(256,))
    | blocks(
        range(30),
        _norms(2816, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
        | _norms(2816, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        | mlp(2816, 2112)
        | weights(ffn_gate_inp=(2816, 128), ffn_gate_up_exps=(2816, 1408, 128), ffn_down_exps=(704, 2816, 128))
        | {"ffn_gate_inp.scale": (2816,), "ffn_down_exps.scale": (128,), "layer_output_scale.weight": (1,)},
    )
    | blocks(
        [index for index, slides in enumerate(_GEMMA_SLIDES) if slides],
        _attention(2816, 4096, 2048) | _norms(256, "attn_q_norm", "attn_k_norm"),
    )
    | blocks(
        range(5, 30, 6),
        weights(attn_q=(2816, 8192), attn_k=(2816, 1024), attn_output=(8192, 2816))
        | _norms(512, "attn_q_norm", "attn_k_norm"),
    ),
    count=658,
)


def _hybrid_keys(value_heads, intermediate):
    return {
        "rope.dimension_sections": [11, 11, 10, 0],
        "rope.dimension_count": 64,
        "expert_feed_forward_length": intermediate,
        "expert_shared_feed_forward_length": intermediate,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": 128 * value_heads,
        "full_attention_interval": 4,
    }


def _linear_attention(hidden, heads):
    v = 128 * heads
    return weights(
        attn_qkv=(hidden, 4096 + v),
        attn_gate=(hidden, v),
        ssm_conv1d=(4, 4096 + v),
        ssm_alpha=(hidden, heads),
        ssm_beta=(hidden, heads),
        ssm_norm=(128,),
        ssm_out=(v, hidden),
    ) | {"ssm_a": (heads,), "ssm_dt.bias": (heads,)}


def _gated_attention(hidden, q):
    return _attention(hidden, q, 512) | weights(attn_q=(hidden, 2 * q)) | _norms(256, "attn_q_norm", "attn_k_norm")


def _hybrid_moe(hidden, intermediate, experts):
    shared = mlp(hidden, intermediate, "_shexp") | weights(ffn_gate_inp_shexp=(hidden,))
    return _moe(hidden, intermediate, experts) | shared


QWEN3_6_35B = Upload(
    "qwen35moe",
    _keys(41, 262144, 2048, heads=16, kv_heads=2, head_dim=256, theta=1e7, epsilon=1e-6, experts=256, top_k=8)
    | _hybrid_keys(value_heads=32, intermediate=512)
    | {"nextn_predict_layers": 1},
    _ends(2048, 248320)
    | blocks(range(41), _norms(2048, "attn_norm", "post_attention_norm") | _hybrid_moe(2048, 512, 256))
    | blocks([index for index in range(40) if index % 4 != 3], _linear_attention(2048, 32))
    | blocks([*range(3, 40, 4), 40], _gated_attention(2048, 4096))
    | blocks([40], nextn(2048)),
    count=753,
)


def _mixer(stem):
    return {f"{stem}_norm.weight": (10240,), f"{stem}_down.weight": (10240, 320), f"{stem}_up.weight": (320, 10240)}


_PRIMES = [20_000_000 + above for above in (3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171)]
FLASH_NEXT = Upload(
    "qwen4exp",
    _keys(48, 262144, 2560, heads=24, kv_heads=2, head_dim=256, theta=1e7, epsilon=1e-6, experts=512, top_k=10)
    | _hybrid_keys(value_heads=48, intermediate=640)
    | {
        "embedding_length_per_layer_input": 160,
        "attention.compress_ratios": [0, 0, 0, 4] * 12,
        "hyper_connection.count": 4,
        "hyper_connection.low_rank": 320,
        "attention.indexer.head_count": 4,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 2048,
        "ple.layers": [1],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 8,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": 248044,
        "ple.image_token_id": 248056,
        "ple.layer_multipliers": [23703573157769, 20109073645365, 8052911324071],
        "ple.head_offsets": list(accumulate(_PRIMES[:-1], initial=0)),
        "ple.head_vocab_sizes": _PRIMES,
    },
    weights(token_embd=(2560, 248320), output=(2560, 248320), per_layer_token_embd=(160, 320001536))
    | _mixer("output_hc")
    | blocks(
        range(48),
        _mixer("hc_attn")
        | _mixer("hc_ffn")
        | weights(hc_attn_inject=(10240, 4), hc_ffn_inject=(10240, 4))
        | _hybrid_moe(2560, 640, 512),
    )
    | blocks([index for index in range(48) if index % 4 != 3], _linear_attention(2560, 48))
    | blocks(
        range(3, 48, 4),
        _gated_attention(2560, 6144)
        | {"indexer.q_proj.weight": (2560, 512), "indexer.k_proj.weight": (2560, 128)}
        | _norms(128, "indexer.q_norm", "indexer.k_norm"),
    )
    | blocks(
        [1],
        weights(ple_key=(2560, 10240), ple_value=(2560, 2560), ple_conv1d=(4, 10240))
        | _norms(10240, "ple_norm_key", "ple_norm_query", "ple_norm_conv"),
    ),
    count=1224,
)


# Unsloth's MTP/mtp-Qwen3.8-Flash-Next-shared-Q8_0.gguf.
FLASH_NEXT_HEAD = Upload(
    "qwen4exp",
    FLASH_NEXT.keys
    | {"block_count": 49, "nextn_predict_layers": 1, "nextn_shared_target_tensors": True}
    | {"attention.compress_ratios": [0, 0, 0, 4] * 12 + [0]},
    {name.replace("blk.47.", "blk.48."): shape for name, shape in FLASH_NEXT.tensors.items() if "blk.47." in name}
    | blocks([48], _mixer("nextn.hc_head") | _norms(2560, "nextn.enorm") | _norms(10240, "nextn.hnorm"))
    | {"blk.48.nextn.eh_proj.weight": (5120, 2560)},
    count=32,
)


def _glm_keys(intermediate, dense, scale):
    return {
        "rope.dimension_count": 64,
        "expert_feed_forward_length": intermediate,
        "expert_shared_count": 1,
        "leading_dense_block_count": dense,
        "expert_gating_func": 2,
        "expert_weights_scale": scale,
        "expert_weights_norm": True,
    }


def _glm_moe(hidden, intermediate, experts):
    return _moe(hidden, intermediate, experts) | mlp(hidden, intermediate, "_shexp") | {"exp_probs_b.bias": (experts,)}


def _glm_attention(hidden):
    biases = {"attn_q.bias": (12288,), "attn_k.bias": (1024,), "attn_v.bias": (1024,)}
    return _norms(hidden, "attn_norm", "post_attention_norm") | _attention(hidden, 12288, 1024) | biases


GLM_4_5_AIR = Upload(
    "glm4moe",
    _keys(47, 131072, 4096, heads=96, kv_heads=8, head_dim=128, theta=1e6, epsilon=1e-5, experts=128, top_k=8)
    | _glm_keys(intermediate=1408, dense=1, scale=1.0)
    | {"feed_forward_length": 10944, "nextn_predict_layers": 1},
    _ends(4096, 151552)
    | blocks(range(47), _glm_attention(4096))
    | blocks([0], mlp(4096, 10944))
    | blocks(range(1, 47), _glm_moe(4096, 1408, 128))
    | blocks([46], nextn(4096))
    | blocks([46], {"nextn.embed_tokens.weight": (4096, 151552), "nextn.shared_head_head.weight": (4096, 151552)}),
    count=803,
)

GLM_4_6 = Upload(
    "glm4moe",
    _keys(93, 202752, 5120, heads=96, kv_heads=8, head_dim=128, theta=1e6, epsilon=1e-5, experts=160, top_k=8)
    | _glm_keys(intermediate=1536, dense=3, scale=2.5)
    | {"feed_forward_length": 12288, "nextn_predict_layers": 1},
    _ends(5120, 151552)
    | blocks(range(93), _glm_attention(5120) | _norms(128, "attn_q_norm", "attn_k_norm"))
    | blocks(range(3), mlp(5120, 12288))
    | blocks(range(3, 93), _glm_moe(5120, 1536, 160))
    | blocks([92], nextn(5120)),
    count=1759,
)

GLM_4_7_FLASH = Upload(
    "deepseek2",
    _keys(47, 202752, 2048, heads=20, kv_heads=1, head_dim=576, theta=1e6, epsilon=1e-5, experts=64, top_k=4)
    | _glm_keys(intermediate=1536, dense=1, scale=1.8)
    | {
        "feed_forward_length": 10240,
        "expert_group_count": 1,
        "expert_group_used_count": 1,
        "vocab_size": 154880,
        "attention.q_lora_rank": 768,
        "attention.kv_lora_rank": 512,
        "attention.value_length": 512,
        "attention.key_length_mla": 256,
        "attention.value_length_mla": 256,
    },
    _ends(2048, 154880)
    | blocks(
        range(47),
        _norms(2048, "attn_norm", "ffn_norm")
        | weights(attn_q_a=(2048, 768), attn_q_a_norm=(768,), attn_q_b=(768, 5120), attn_output=(5120, 2048))
        | weights(attn_kv_a_mqa=(2048, 576), attn_kv_a_norm=(512,), attn_k_b=(192, 512, 20), attn_v_b=(512, 256, 20)),
    )
    | blocks([0], mlp(2048, 10240))
    | blocks(range(1, 47), _glm_moe(2048, 1536, 64)),
)
