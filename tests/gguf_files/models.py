"""Each tiny model: its config, its mix of types, and its random weights. All can be split over two cards."""

import copy
import re
from dataclasses import dataclass, field

import torch

from .vocabularies import VOCABULARIES

VOCABULARY = 320
HIDDEN = 256
DRAFTED_TOKEN = 0
"""A draft head's last norm has a gain of zero, so all its logits are equal and it proposes this."""

ROUTER = re.compile(r".*\.(gate|router|router\.proj)\.weight")
_WRITES_RESIDUAL = re.compile(r".*\.(o|out|down|value)_proj([._]bias|\.weight)?")
_ROUTE = 3.0


@dataclass(frozen=True)
class Model:
    config: dict
    pre: str
    """Which vocabulary."""
    mix: str
    types: dict = field(default_factory=dict)
    """Exceptions to the mix. The first pattern that is found in a tensor's name counts."""
    importance: bool = False
    parts: int = 1

    def in_transformers(self):
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_config(self._config(), attn_implementation="eager", dtype=torch.float32).eval()

    def full_config(self):
        return self._config().to_dict() | self.config

    def _config(self):
        from transformers import AutoConfig

        return AutoConfig.for_model(**copy.deepcopy(_SHARED | self.config))


def _rope(theta, **more):
    return {"rope_type": "default", "rope_theta": theta, **more}


_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "eos_token_id": None,
}
_QWEN_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "head_dim": 128,
    "rope_parameters": _rope(1e7, partial_rotary_factor=0.5, mrope_section=[11, 11, 10], mrope_interleaved=True),
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "mtp_num_hidden_layers": 1,
    "eos_token_id": VOCABULARIES["qwen35"].id_of("<|endoftext|>", VOCABULARY),
}
_GLM = {
    "first_k_dense_replace": 1,
    "intermediate_size": 64,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 1.8,
}

MODELS = {
    "qwen3moe": Model(
        config={
            "model_type": "qwen3_moe",
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 128,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "norm_topk_prob": True,
            "rope_parameters": _rope(1e6),
        },
        pre="qwen2",
        mix="Q4_K_M",
    ),
    "granitemoe": Model(
        config={
            "model_type": "granitemoe",
            "num_hidden_layers": 1,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "intermediate_size": 64,
            "attention_multiplier": 0.1875,
            "embedding_multiplier": 12.0,
            "residual_multiplier": 0.7,
            "logits_scaling": 2.5,
            "tie_word_embeddings": True,
            "rope_parameters": _rope(1.5e6),
        },
        pre="refact",
        mix="Q4_K_M",
    ),
    "qwen35moe": Model(
        config=_QWEN_HYBRID
        | {
            "model_type": "qwen3_5_moe_text",
        },
        pre="qwen35",
        mix="IQ3_XXS",
        types={
            "^token_embd": "iq3_s",
            "^output": "q4_k",
            "attn_qkv": "iq3_xxs",
            "attn_gate": "iq3_s",
            "ssm_(alpha|beta)": "q8_0",
            "ssm_out": "q4_k",
            "attn_(q|output)|eh_proj": "q2_k",
            "attn_(k|v)": "iq4_xs",
            "ffn_down": "iq4_nl",
            r"blk\.2\.ffn_(gate|up)_exps": "q2_k",  # A draft head gets no importance matrix.
            "ffn_(gate|up)_exps": "iq2_s",
            "ffn_(gate|up)_shexp": "q4_k",
        },
        importance=True,
        parts=3,
    ),
    "gpt-oss": Model(
        config={
            "model_type": "gpt_oss",
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 64,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "intermediate_size": 64,
            "sliding_window": 32,
            "max_position_embeddings": 131072,
        },
        pre="gpt-4o",
        mix="Q4_0",
        types={"^token_embd": "q5_0", "^output": "q4_0", "_exps": "mxfp4", "attn_v": "q5_1", "attn_output": "q4_1"},
    ),
    "gemma4": Model(
        config={
            "model_type": "gemma4_text",
            "layer_types": ["sliding_attention", "full_attention"],
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "num_global_key_value_heads": 1,
            "head_dim": 64,
            "global_head_dim": 128,
            "attention_k_eq_v": True,
            "sliding_window": 32,
            "hidden_size_per_layer_input": 0,
            "intermediate_size": 64,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
            "final_logit_softcapping": 6.0,
        },
        pre="gemma4",
        mix="Q3_K_M",
        types={"^token_embd": "q4_k", "attn_output|ffn_down": "q4_0"},
    ),
    "glm4moe": Model(
        config=_GLM
        | {
            "model_type": "glm4_moe",
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 64,
            "attention_bias": True,
            "use_qk_norm": True,
            "moe_intermediate_size": 64,
            "num_nextn_predict_layers": 1,
            "rope_parameters": _rope(1e6, partial_rotary_factor=0.5),
        },
        pre="glm4",
        mix="Q2_K",
        types={
            "^token_embd": "q3_k",
            "^output": "q3_k",
            "embed_tokens|shared_head_head|attn_k": "q3_k",
            r"blk\.0\.ffn_down": "f16",
        },
    ),
    "deepseek2": Model(
        config=_GLM
        | {
            "model_type": "glm4_moe_lite",
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "q_lora_rank": 64,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 64,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "moe_intermediate_size": 256,  # So that two cards cut a block of 256.
            "num_nextn_predict_layers": 0,
            "rope_parameters": _rope(1e6),
        },
        pre="glm4",
        mix="Q2_K",
        types={
            "^token_embd": "q3_k",
            "^output": "q3_k",
            "ffn_gate_exps": "iq2_xxs",
            "ffn_up_exps": "iq2_xs",
            "ffn_down_exps": "iq3_xxs",
            "attn_output|ffn_down_shexp": "q2_k",
        },
        importance=True,
    ),
    "qwen4exp": Model(
        config=_QWEN_HYBRID
        | {
            "model_type": "qwen4_exp_text",
            "output_gate_type": "sigmoid",
            "hc_lowrank": 32,
            "indexer_n_heads": 4,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 128,
            "indexer_budget": 384,
            "indexer_compress_ratio": 4,
            "ple_layer_ids": [1],
            "ple_embed_dim": 256,
            "heads_per_ngram": 4,
            "ngram_vocab_size_base": 100,
            "image_token_id": VOCABULARIES["qwen35"].id_of("<|image_pad|>", VOCABULARY),
        },
        pre="qwen35",
        mix="IQ2_S",
        # No mix applies to an architecture that llama-quantize does not know. What is not named here stays in fp32.
        types={
            r"blk\.0\.hc_.*_inject|ffn_gate_inp|norm|ssm_(conv1d|a$|dt)": "f32",
            r"ssm_(alpha|beta)|blk\.1\.indexer": "bf16",
            "ple_conv1d": "f16",
            "inject": "q8_0",
            "per_layer_token_embd|[.]ffn_down|hc_.*up": "iq4_nl",
            "^token_embd": "iq3_s",
            r"^output\.|_shexp": "q4_k",
            "attn_(k|v)": "iq4_xs",
            "attn_qkv|_exps|ple_key": "iq2_s",
            "attn_|ssm_out|ple_value|hc_.*down|eh_proj|indexer": "q2_k",
        },
    ),
}


def blank_state(model):
    """Return the state of a new model, with that of its draft head, which transformers leaves out."""
    state, config = dict(model.state_dict()), model.config
    last = model.model.layers[-1].state_dict()
    gain = torch.zeros(HIDDEN)
    if getattr(config, "mtp_num_hidden_layers", 0):
        head = {f"layers.0.{name}": tensor for name, tensor in last.items()} | {"pre_fc_norm_embedding.weight": gain}
        if hasattr(model.model, "hyper_connection_mixer"):
            head |= model.model.hyper_connection_mixer.state_dict(prefix="hyper_connection_mixer.")
            head |= {f"fc_{part}.weight": torch.zeros(HIDDEN, HIDDEN) for part in ("embedding", "hidden")}
            head["pre_fc_norm_hidden.weight"] = gain.repeat(config.hc_count)
        else:
            head["fc.weight"] = torch.zeros(HIDDEN, 2 * HIDDEN)
            head |= {"pre_fc_norm_hidden.weight": gain, "norm.weight": gain}
        state |= {f"mtp.{name}": tensor for name, tensor in head.items()}
    elif config.model_type == "glm4_moe":
        head = last | {f"{name}.weight": gain + 1 for name in ("enorm", "hnorm", "shared_head.norm")}
        head["eh_proj.weight"] = torch.zeros(HIDDEN, 2 * HIDDEN)
        head |= {f"{name}.weight": state["lm_head.weight"] for name in ("embed_tokens", "shared_head.head")}
        state |= {f"model.layers.{config.num_hidden_layers}.{name}": tensor for name, tensor in head.items()}
    return state


def random_state(model):
    """Return weights under which every part of the model moves the logits, and rounding never changes an expert.

    The first few channels of the residual are kept for routing. A token's embedding says there which experts it takes,
    no layer writes to them, and each router reads them in an order of its own.
    """
    torch.manual_seed(0)
    config, blank = model.config, blank_state(model)
    experts = next(len(tensor) for name, tensor in blank.items() if ROUTER.fullmatch(name))
    state = {name: _random(name, tensor, config, experts) for name, tensor in blank.items()}

    # Where a bias takes part in the choice, one expert has a low score and is always chosen.
    favoured = int(config.model_type.startswith("glm"))
    top_k = getattr(config, "top_k_experts", None) or config.num_experts_per_tok
    chosen = favoured + torch.rand(VOCABULARY, experts - favoured).argsort()[:, : top_k - favoured]
    routes = torch.zeros(VOCABULARY, experts).scatter(1, chosen, _ROUTE * (1 + torch.rand(chosen.shape) / 2))
    routes[:, :favoured] = -_ROUTE / 3
    embedding = state["model.embed_tokens.weight"]
    embedding[:, :experts] = routes
    embedding /= {"granitemoe": 12, "gemma4_text": HIDDEN**0.5}.get(config.model_type, 1)  # Which they multiply by.
    if config.tie_word_embeddings:
        state["lm_head.weight"] = embedding

    for name in filter(ROUTER.fullmatch, blank):
        order = torch.randperm(experts)
        state[name] *= 0.15
        state[name][:, :experts] = torch.eye(experts)[order]
        state[name] *= {"gemma4_text": HIDDEN**0.5, "qwen4_exp_text": 2}.get(config.model_type, 1)
        if favoured:
            state[name.replace("weight", "e_score_correction_bias")] = (order == 0) + torch.rand(experts) / 20
    for name in blank:
        if name.endswith("embed_tokens.weight"):  # GLM's draft head has copies of these two.
            state[name] = embedding
        elif name.endswith("shared_head.head.weight"):
            state[name] = state["lm_head.weight"]
    return state


def _random(name, initial, config, experts):
    if not initial.is_floating_point():
        return initial
    if name in ("mtp.norm.weight", "mtp.hyper_connection_mixer.hc_norm.weight") or "shared_head.norm" in name:
        return initial - 1
    if name.endswith("A_log"):  # From a state that lasts for a hundred tokens to one that lasts for a few.
        return torch.linspace(-5, -1.5, len(initial))
    if name.endswith("dt_bias"):
        return torch.linspace(-1, 2, len(initial))
    if name.endswith("sinks"):
        return 2 + torch.randn_like(initial)
    if name.endswith("layer_scalar"):
        return 0.5 + torch.rand(1) / 4

    is_bias = name.endswith("bias")
    transposed = config.model_type == "gpt_oss" and initial.ndim == 3
    if is_bias:
        values = (torch.rand_like(initial) - 0.5) / (2 if "router" in name else 1)
    elif initial.ndim == 1:
        values = initial + torch.rand_like(initial) - 0.5
        if len(values) % HIDDEN == 0:
            values.view(-1, HIDDEN)[:, :experts] = initial[0]
        if name.endswith("q_norm.weight") and config.model_type == "gemma4_text":  # It does not scale its scores.
            values /= len(values) ** 0.5
    elif "embed" in name:
        values = torch.randn_like(initial)
    else:
        values = torch.randn_like(initial) / initial.shape[-2 if transposed else -1] ** 0.5
    if name == "lm_head.weight" and config.model_type == "qwen4_exp_text":  # Its last gate halves the input.
        values *= 2
    if _WRITES_RESIDUAL.fullmatch(name):
        values.narrow(-1 if is_bias or transposed else -2, 0, experts).zero_()
    return values
