"""The tables undo llama.cpp's converter. They are held to llama.cpp itself, and to a converter written apart."""

import copy
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import gguf
import pytest
import torch

from tests import gguf_files
from tests.checkpoints.gguf_writing import read_header
from tests.gguf_files import dequantised, models
from tools.llama_cpp import convert, metadata, tensors
from vllm_rdna_moe.checkpoints.gguf.architectures import ARCHITECTURES, describe
from vllm_rdna_moe.checkpoints.gguf.header import GgufError
from vllm_rdna_moe.weights.blocks import Blocks

TOKENS = torch.randint(models.VOCABULARY, (48,), generator=torch.Generator().manual_seed(0)).tolist()


@cache
def header_of(name):
    return read_header(gguf_files.path(name))


def state_of(model):
    """Return the tensors as transformers holds them, which is with each expert's gate and up in one matrix."""
    state = {}
    for name, source in model.tensors.items():
        read = source.read()
        assert isinstance(read, Blocks) == source.is_quantised
        assert getattr(read, "inputs", None) == source.inputs
        state[name.replace("router.layer", "router")] = read if source.format == "i64" else source.values()
        assert state[name.replace("router.layer", "router")].shape == source.shape
    for experts in [name.removesuffix(".gate_proj.weight") for name in state if ".experts.gate_proj.weight" in name]:
        gate, up, down = (state.pop(f"{experts}.{part}_proj.weight") for part in ("gate", "up", "down"))
        if model.config["model_type"] == "gpt_oss":
            gate_up, down = torch.stack([gate.mT, up.mT], dim=-1).flatten(-2), down.mT
            biases = [state.pop(f"{experts}.{part}_proj.bias") for part in ("gate", "up", "down")]
            state[f"{experts}.gate_up_proj_bias"] = torch.stack(biases[:2], dim=-1).flatten(-2)
            state[f"{experts}.down_proj_bias"] = biases[2]
        else:
            gate_up = torch.cat([gate, up], dim=1)
        state |= {f"{experts}.gate_up_proj": gate_up, f"{experts}.down_proj": down}
    if model.config["tie_word_embeddings"]:
        state["lm_head.weight"] = state["model.embed_tokens.weight"]
    return state


def in_transformers(config, state):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**copy.deepcopy(config))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    assert [type(model).__name__] == config.architectures
    model.load_state_dict({name: state[name] for name in model.state_dict()})
    return model


def in_memory(header, **stored):
    """Return the header with other tensors, which are fp32. None takes one out."""
    held = {
        name: SimpleNamespace(format="fp32", shape=tuple(tensor.shape), read=lambda tensor=tensor: tensor)
        for name, tensor in stored.items()
        if tensor is not None
    }
    return replace(header, tensors={name: each for name, each in header.tensors.items() if name not in stored} | held)


def test_every_architecture_has_a_file():
    assert set(gguf_files.NAMES) == set(ARCHITECTURES)


@pytest.mark.parametrize("name", gguf_files.NAMES)
def test_a_quantised_file_gives_the_gguf_packages_values_and_llama_cpps_logprobs(name):
    model = describe(header_of(name))
    state = state_of(model)
    torch.testing.assert_close(state, dequantised.model_and_state(name)[1], rtol=0, atol=0)
    if name != gguf_files.UNKNOWN_TO_LLAMA_CPP:
        tokens, expected = gguf_files.logprobs(name)
        logprobs = dequantised.logprobs(in_transformers(model.config, state), tokens)
        assert (logprobs - torch.from_numpy(expected)).abs().max() <= 0.15


_VARIANTS = {
    "gemma4 with its own values": ("gemma4", {"attention_k_eq_v": False, "num_global_key_value_heads": 2}),
    "glm4moe without biases or norms": ("glm4moe", {"attention_bias": False, "use_qk_norm": False}),
    "qwen35moe with three value heads a key": ("qwen35moe", {"linear_num_value_heads": 6}),
    "deepseek2 without dense layers": ("deepseek2", {"first_k_dense_replace": 0, "mlp_layer_types": ["sparse"] * 2}),
}


@pytest.mark.parametrize("case", [*gguf_files.NAMES, *_VARIANTS])
def test_a_model_comes_back_from_an_fp32_file(case, tmp_path):
    name, changes = _VARIANTS.get(case, (case, {}))
    tiny = replace(models.MODELS[name], config=models.MODELS[name].config | changes)
    original, config = tiny.in_transformers(), tiny.full_config()
    published = {  # In bf16, as published models are.
        key: tensor.bfloat16() if tensor.is_floating_point() else tensor
        for key, tensor in models.random_state(original).items()
    }
    state = {key: tensor.float() if tensor.is_floating_point() else tensor for key, tensor in published.items()}
    original.load_state_dict({key: state[key] for key in original.state_dict()})
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", name)
    metadata.add(writer, config, state)
    for stored, tensor in tensors.converted(state, config).items():
        writer.add_tensor(stored, tensor.contiguous().numpy())
    convert.finish(writer, gguf.LlamaFileType.ALL_F32)

    model = describe(read_header(tmp_path / "model.gguf"))
    back = state_of(model)
    as_published = {key: tensor.to(published[key].dtype) for key, tensor in back.items()}
    torch.testing.assert_close(as_published, published, rtol=0, atol=2**-24)  # 1 + w is rounded to that.
    restored = in_transformers(model.config, back)
    torch.testing.assert_close(dequantised.logprobs(restored, TOKENS), dequantised.logprobs(original, TOKENS))
    theirs, ours = original.config.to_dict(), restored.config.to_dict()
    differing = {key for key in theirs.keys() & ours.keys() if theirs[key] != ours[key]}
    assert differing <= {"architectures", "dtype", "split_ngram_parts", "ngram_vocab_size_base", "eos_token_id"}


def test_granite_may_have_a_shared_expert():
    header = header_of("granitemoe")
    torch.manual_seed(0)
    gate, up, down = torch.randn(32, 256), torch.randn(32, 256), torch.randn(256, 32)
    parts = {"gate": gate, "up": up, "down": down}
    shared = {f"blk.0.ffn_{name}_shexp.weight": each for name, each in parts.items()}
    keys = header.metadata | {"granitemoe.expert_shared_feed_forward_length": 32}
    model = describe(in_memory(replace(header, metadata=keys), **shared))
    mlp = in_transformers(model.config, state_of(model)).model.layers[0].shared_mlp
    x = torch.randn(3, 256)
    torch.testing.assert_close(mlp(x), (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T)


_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}


@pytest.mark.parametrize("name, count", [("qwen4exp", 13), ("glm4moe", 8)])
def test_tensors_that_a_converter_fused_come_apart(name, count):
    stored = dequantised.stored(name)
    changes = {}
    for fused, parts in _FUSED.items():
        for pattern in (f"blk.{layer}.{{}}.{leaf}" for layer in range(3) for leaf in ("weight", "bias")):
            if all(pattern.format(part) in stored for part in parts):
                found = [stored[pattern.format(part)] for part in parts]
                values = [torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in found]
                changes |= dict.fromkeys(map(pattern.format, parts))
                if fused == "hc_attn_down_inject":  # The newest converter pads it, and the one before did not.
                    values.append(torch.zeros(-sum(map(len, values)) % 128, values[0].shape[1]))
                changes[pattern.format(fused)] = torch.cat(values, dim=max(values[0].ndim - 2, 0))
    assert sum(tensor is not None for tensor in changes.values()) == count
    apart, together = describe(header_of(name)), describe(in_memory(header_of(name), **changes))
    assert together.config == apart.config
    torch.testing.assert_close(state_of(together), state_of(apart), rtol=0, atol=0)


@pytest.mark.parametrize("name", gguf_files.NAMES)
def test_matrices_keep_their_blocks_and_large_ones_are_not_copied(name):
    header = header_of(name)
    for key, source in describe(header).tensors.items():
        if source.format == "i64" or key.endswith("kv_b_proj.weight"):
            continue
        for part in source.parts or [source]:
            assert part.format == header.tensors[part.stored_name].format
        if any(word in key for word in (".experts.", "embed_tokens", "lm_head", "ngram_embedding", "out_proj")):
            mapped = header.tensors[source.stored_name].read()
            assert source.read().data.untyped_storage().data_ptr() == mapped.untyped_storage().data_ptr()


def test_parts_of_different_types_keep_them():
    values = torch.randn(128, 256)
    model = describe(in_memory(header_of("qwen4exp"), **{"blk.2.indexer.k_proj.weight": values}))
    source = model.tensors["mtp.layers.0.self_attn.indexer.index_qk_proj.weight"]
    q, k = source.parts
    assert q.is_quantised and (k.format, source.format) == ("fp32", "fp32")
    assert torch.equal(source.read(), torch.cat([q.values(), values]))


@pytest.mark.parametrize(
    "name, stored, values, read, message",
    [
        ("gemma4", "rope_freqs.weight", torch.ones(64), "model.norm.weight", "does not rotate just a quarter"),
        ("qwen35moe", "blk.0.ssm_a", torch.ones(4), "model.layers.0.linear_attn.A_log", "is not negative"),
    ],
)
def test_values_that_the_config_cannot_express_are_refused_as_they_are_read(name, stored, values, read, message):
    model = describe(in_memory(header_of(name), **{stored: values}))
    with pytest.raises(GgufError, match=f"{stored} {message}"):
        model.tensors[read].read()
