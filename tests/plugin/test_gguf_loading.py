"""Whole GGUF files, loaded and not run: from the header alone, from the hub, as drafts, and in little memory."""

import contextlib
import dataclasses
import re
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests import forking, gguf_files
from tests.checkpoints import hub
from tests.plugin.engine import configure
from tools.rehearsal import models, uploads
from vllm_rdna_moe.checkpoints.gguf import GgufError

pytestmark = pytest.mark.server
SLOW = pytest.mark.slow


def in_a_fork(function, *arguments):
    return forking.ON_EMULATOR.call(function, *arguments)


def load(config, model_config=None):
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    config.compilation_config.static_forward_context.clear()
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            with tempfile.TemporaryDirectory() as store:
                distributed.init_distributed_environment(1, 0, f"file://{store}/store", 0, backend="gloo")
                distributed.ensure_model_parallel_initialized(1, 1)
        return get_model(vllm_config=config, model_config=model_config)


def packed_layers(model):
    """Return the dense layers that hold the file's own types."""
    claiming = ((name, layer) for name, layer in model.named_modules() if hasattr(layer, "rdna_moe_claim"))
    return {name: layer for name, layer in claiming if hasattr(layer, "weight")}


def from_the_hub(cache):
    from vllm_rdna_moe.plugin import families
    from vllm_rdna_moe.serve import dry_model

    def downloaded():
        return any(Path(cache).rglob("*.gguf"))

    def head_of(model):
        return model.lm_head.quant_method.apply(model.lm_head, torch.ones(1, 256, dtype=torch.half))

    name, options = "org/tiny-GGUF:Q4_K_M", {"dtype": "float16", "hf_overrides": {"rms_norm_eps": 0.25}}
    with hub.running(cache) as server:
        server.publish("org/tiny-GGUF", {"tiny-Q4_K_M.gguf": gguf_files.path("qwen3moe")})
        config = configure(name, **options)
        assert (config.model_config.served_model_name, config.model_config.hf_config.rms_norm_eps) == (name, 0.25)
        dry = dry_model.build(config)
        dummy = load(configure(name, load_format="dummy", **options))
        assert not dry.refusal and not downloaded()
        real = load(config)
        assert downloaded()
        requests = len(server.requests)
        with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
            offline = load(configure(name, **options))
        assert len(server.requests) == requests
    assert head_of(dummy).isfinite().all() and head_of(dummy).any() and not torch.equal(head_of(dummy), head_of(real))
    assert torch.equal(head_of(offline), head_of(real))
    assert dry.weight_bytes == families.weight_bytes(real) == families.weight_bytes(dummy)
    assert dry.decisions == tuple(families.describe(real, config.model_config, even_if_off=True))
    return dry


def test_a_file_on_the_hub_is_judged_and_timed_before_it_is_downloaded_and_then_works_offline(tmp_path):
    dry, log = in_a_fork(from_the_hub, tmp_path)
    assert "rdna_moe: packing the weights as they are read from the file" in log
    formats = {each.layer.removeprefix("model."): (each.kind, each.format) for each in dry.decisions if each.ours}
    assert formats["embed_tokens"] == ("embedding", "q4_k") and formats["lm_head"] == ("lm_head", "q6_k")
    assert formats["layers.1.self_attn.qkv_proj"] == ("dense", "q4_k, q6_k")
    assert [each.format for each in dry.taken] == ["q4_k, q5_0", "q4_k, q8_0"]


def draft_of(name, projection):
    """Load a file's draft head. Return its claims, and what one of its packed projections makes of one input."""
    from vllm_rdna_moe.serve import dry_model

    config = configure(gguf_files.path(name), draft=True, dtype="float16")
    assert [each.ours for each in dry_model.build(config).decisions if each.layer.endswith(projection)][-1]
    draft = load(config, config.speculative_config.draft_model_config)
    claims = [each.rdna_moe_claim for each in draft.modules() if hasattr(each, "rdna_moe_claim")]
    (layer,) = (each for path, each in packed_layers(draft).items() if path.endswith(projection))
    x = torch.randn(1, layer.input_size).half()
    return {name for claim in claims for name in claim.sources}, x.tolist(), layer(x)[0].view(1, -1).tolist()


@pytest.mark.parametrize(
    ("name", "layer", "projection"),
    [("qwen35moe", "mtp.layers.0", "self_attn.o_proj"), ("glm4moe", "model.layers.2", "eh_proj")],
)
def test_a_draft_takes_its_own_layer_of_the_file(name, layer, projection):
    from tests.gguf_files import dequantised
    from tests.plugin.layers import assert_close

    (claimed, x, y), _ = in_a_fork(draft_of, name, projection)
    assert {f"{layer}.mlp.experts.down_proj.weight", f"{layer}.self_attn.k_proj.weight"} <= claimed
    assert {each for each in claimed if not each.startswith((layer, "mtp."))} == {
        "model.embed_tokens.weight",
        "lm_head.weight",
    }
    weights = dequantised.model_and_state(name)[1][f"{layer}.{projection}.weight"]
    assert_close(torch.tensor(y), torch.tensor(x) @ weights.T)


def refusals():
    from vllm_rdna_moe.plugin.gguf import loading

    file, real, found = gguf_files.path("qwen3moe"), loading.open_model, []

    def changed(change):
        def open_model(*arguments, **keywords):
            model = real(*arguments, **keywords)
            return dataclasses.replace(model, tensors=change(model.tensors))

        return mock.patch.object(loading, "open_model", open_model)

    norm, projection = "model.layers.0.input_layernorm.weight", "model.layers.0.self_attn.o_proj.weight"
    for context, options in (
        (contextlib.nullcontext(), {"hf_overrides": {"num_hidden_layers": 1}}),
        (changed(lambda tensors: {name: each for name, each in tensors.items() if name != norm}), {}),
        (changed(lambda tensors: tensors | {projection.replace("weight", "bias"): tensors[norm]}), {}),
    ):
        with context, pytest.raises(GgufError) as refusal:
            load(configure(file, **options))
        found.append(str(refusal.value).removeprefix(f"rdna_moe: {file}: "))
    return found


def test_no_tensor_goes_unused_and_none_is_missing():
    (beyond, missing, extra), _ = in_a_fork(refusals)
    assert beyond.startswith("model.layers.1.") and "VLLM_RDNA_MOE" not in beyond
    assert missing == "model.layers.0.input_layernorm.weight: the checkpoint lacks this tensor."
    assert extra == "model.layers.0.self_attn.o_proj.bias: nothing would use this tensor."


def anonymous_bytes():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def growth_while_loading(path):
    """Load a file with packers that write nothing, as if to a card. Return the most memory that anything else took."""
    from vllm_rdna_moe.core.packing import part_of
    from vllm_rdna_moe.families.linear.op import Dense
    from vllm_rdna_moe.families.moe.packing import PackedExperts
    from vllm_rdna_moe.plugin.gguf import dense, experts
    from vllm_rdna_moe.weights.parts import shape_of_parts, shape_of_stacks

    def untouched(*shape):
        seen.append(anonymous_bytes())
        return torch.empty(shape, dtype=torch.uint8)

    def pack_parts(parts, device):
        shape = shape_of_parts(list(map(part_of, parts)))
        return Dense(untouched(shape.nbytes), shape.to_text())

    def pack_stacks(gate, up, down, activation, device):
        shape = shape_of_stacks(*map(part_of, (gate, up, down)), activation)
        w13, w2 = (untouched(len(gate.data), each.nbytes) for each in (shape.gate_up, shape.down))
        return PackedExperts(w13, w2, shape.to_text())

    dense.pack_parts, experts.pack_stacks = pack_parts, pack_stacks
    config, seen = configure(path), [anonymous_bytes()]
    load(config)
    return max(seen) - seen[0]


def test_loading_holds_none_of_the_file(tmp_path):
    config = models.QWEN3_30B | {"num_hidden_layers": 4, "max_position_embeddings": 1024}
    path = uploads.write(tmp_path / "sparse.gguf", "qwen3-30b-q4_k_m", config)
    growth, _ = in_a_fork(growth_while_loading, path)
    print(f"{growth >> 20} MiB for a file of {path.stat().st_size >> 20} MiB")
    assert growth < 150 << 20 < path.stat().st_size / 10  # Less than the embedding, the head or one layer's experts.
