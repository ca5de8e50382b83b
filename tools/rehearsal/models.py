"""The config.json of each recipe's model, and of two others. What is left out has transformers' default.

Granite's values are from its own file. The others are from copies of the publishers' files in public repositories:
of Qwen3.8-Flash-Next-FP8, Qwen3.5-35B-A3B (whose shapes Qwen3.6-35B-A3B keeps), gpt-oss-20b and gemma-4-26B-A4B-it.
Qwen3-30B's, Qwen3.5-122B's and gpt-oss-120b's are the published shapes, and GLM-4.7-Flash's are transformers' defaults
for it. Each quantisation follows its checkpoint's description.
"""

import copy
import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]


def _compressed_tensors(group: int, symmetric: bool, ignore: str = r"re:^(?!.*\.experts(\.|$)).*") -> Config:
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": group, "symmetric": symmetric}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": [ignore, "re:mtp.*"],
    }


_QWEN_HYBRID = {
    "head_dim": 256,
    "num_key_value_heads": 2,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "eos_token_id": 248044,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}

QWEN3_30B: Config = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "float16",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "moe_intermediate_size": 768,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
}

QWEN3_6_35B: Config = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "model_type": "qwen3_5_moe",
    "dtype": "bfloat16",
    "text_config": {
        **_QWEN_HYBRID,
        "num_hidden_layers": 40,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "attn_output_gate": True,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "quantization_config": _compressed_tensors(32, symmetric=False),
}

QWEN3_5_122B: Config = {
    **QWEN3_6_35B,
    "text_config": {
        **QWEN3_6_35B["text_config"],
        "num_hidden_layers": 48,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 12,
        "hidden_size": 3072,
        "num_attention_heads": 32,
        "linear_num_value_heads": 64,
        "moe_intermediate_size": 1024,
        "shared_expert_intermediate_size": 1024,
    },
}

FLASH_NEXT: Config = {
    "architectures": ["Qwen4ExpForConditionalGeneration"],
    "model_type": "qwen4_exp",
    "dtype": "bfloat16",
    "text_config": {
        **_QWEN_HYBRID,
        "num_hidden_layers": 48,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 12,
        "hidden_size": 2560,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640,
        "output_gate_type": "sigmoid",
        "hc_count": 4,
        "hc_lowrank": 320,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "ple_embed_dim": 2560,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
        "make_ngram_vocab_size_divisible_by": 128,
        "split_ngram_parts": 128,
        "mtp": {"hybrid": True, "layer_types": ["full_attention"], "num_hidden_layers": 1, "rope_theta": 1e7},
    },
    "quantization_config": _compressed_tensors(128, symmetric=True),
}

GRANITE: Config = {
    "architectures": ["GraniteMoeForCausalLM"],
    "model_type": "granitemoe",
    "dtype": "float16",
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "intermediate_size": 512,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "tie_word_embeddings": True,
    "vocab_size": 49155,
    "max_position_embeddings": 131072,
    "quantization_config": _compressed_tensors(128, symmetric=True),
}

GPT_OSS_20B: Config = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "num_hidden_layers": 24,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "eos_token_id": 200002,
    "vocab_size": 201088,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 150000,
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            *("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")
        ],
    },
}

GPT_OSS_120B: Config = {
    **GPT_OSS_20B,
    "num_hidden_layers": 36,
    "layer_types": ["sliding_attention", "full_attention"] * 18,
    "num_local_experts": 128,
}

GEMMA_4_26B: Config = {
    "architectures": ["Gemma4ForConditionalGeneration"],
    "model_type": "gemma4",
    "dtype": "bfloat16",
    "tie_word_embeddings": True,
    "text_config": {
        "num_hidden_layers": 30,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5,
        "hidden_size": 2816,
        "hidden_size_per_layer_input": 0,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "head_dim": 256,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "use_bidirectional_attention": "vision",
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
        "vocab_size": 262144,
        "max_position_embeddings": 262144,
    },
    "vision_config": {"hidden_size": 1152, "head_dim": 72, "num_attention_heads": 16, "num_key_value_heads": 16},
    "quantization_config": _compressed_tensors(32, symmetric=True, ignore=r"re:.*(vision|router|lm_head|\.mlp\.).*"),
}

GLM_4_7_FLASH: Config = {
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "model_type": "glm4_moe_lite",
    "dtype": "bfloat16",
    "num_hidden_layers": 47,
    "first_k_dense_replace": 1,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "n_routed_experts": 64,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "topk_method": "noaux_tc",
    "routed_scaling_factor": 1.8,
    "vocab_size": 154880,
    "max_position_embeddings": 202752,
    "quantization_config": _compressed_tensors(32, symmetric=True),
}

OF_RECIPE = {
    "demo-radeon": GRANITE,
    "qwen3-30b": QWEN3_30B,
    "qwen3.6-35b": QWEN3_6_35B,
    "gemma-4-26b": GEMMA_4_26B,
    "gpt-oss-20b": GPT_OSS_20B,
    "gpt-oss-120b": GPT_OSS_120B,
    "flash-next": FLASH_NEXT,
    "flash-next-mtp2": FLASH_NEXT,
    "flash-next-pp": FLASH_NEXT,
    "qwen3.6-35b-gguf": QWEN3_6_35B,
    "flash-next-gguf": FLASH_NEXT,
}
ALL = {**OF_RECIPE, "glm-4.7-flash": GLM_4_7_FLASH, "qwen3.5-122b": QWEN3_5_122B}
"""Two models have no recipe. One stands for latent attention (MLA), and one for a name that needs the expert cache."""

MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>"),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
]


def few_layers(config: Config, stages: int = 1, at_least: int = 2) -> Config:
    """Cut each stage down to one layer of each kind, keeping the layer that holds Flash-Next's n-gram table."""
    config = copy.deepcopy(config)
    text = config.get("text_config", config)
    kinds = list(dict.fromkeys(text.get("layer_types", [])))
    kinds = kinds[:1] * (max(text.get("ple_layer_ids", [1])) - 1) + kinds
    kinds = (kinds * at_least)[: max(len(kinds), at_least)]  # vLLM's gpt-oss takes it that its kinds alternate.
    text["num_hidden_layers"] = max(len(kinds), at_least) * stages
    if kinds:
        text["layer_types"] = kinds * stages
    return config


def write(folder: Path, config: Config) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_tokenizer(folder: Path) -> Path:
    """Write a tokenizer of single bytes and of the markers that the recipes' parsers look for."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_tokens(MARKERS)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder
