"""No tensor of a checkpoint is dropped, missed or misread unnoticed, whatever kind of module owns it."""

import json
import random
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.plugin import layers
from tests.plugin.dense import everything
from tests.plugin.engine import Refused
from tests.plugin.models import EXPERTS, GROUP, HIDDEN, INTERMEDIATE, Model
from tools import make_checkpoint
from tools.make_checkpoint import Family, Format, encode, quantization_config, random_projection
from vllm_rdna_moe.checkpoints import Checkpoint, CheckpointError, embedding

server, slow = pytest.mark.server, pytest.mark.slow
BOTH = ["experts", "linear"]
UNCHUNKED = {"attention_chunk_size": None}  # The emulated platform lacks Llama 4's chunks. The prompts fit one.
EMBEDDING = "model.embed_tokens"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": []}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": []}


def in_fp8(weight, axes):
    """Return codes, scales that are shared along `axes`, and what they stand for."""
    scales = weight.abs().amax(axes, keepdim=True) / 448
    codes = (weight / scales).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * scales


def random_nvfp4(*shape, seed=0):
    """Return codes, scales, the global scale, and what they stand for."""
    generator = torch.Generator().manual_seed(seed)
    nibbles = torch.randint(16, shape, generator=generator, dtype=torch.uint8)
    scales = (1 + torch.rand(*shape[:-1], shape[-1] // 16, generator=generator)).to(torch.float8_e4m3fn)
    overall = torch.tensor(0.25 / shape[-1] ** 0.5)
    values = E2M1[nibbles.int()] * scales.float().repeat_interleave(16, -1) * overall
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4, scales, overall, values


def in_int4(model, endings, stored_as):
    """Make the projections whose names end so int4, and return their tensors."""
    generator, stored = torch.Generator().manual_seed(1), {}
    for name in [name for name in model.tensors if name.removesuffix(".weight").endswith(endings)]:
        symmetric = make_checkpoint.is_symmetric(stored_as)
        projection = random_projection(*model.tensors[name].shape, GROUP, symmetric, generator)
        model.tensors[name] = projection.dense().float()
        stored[name.removesuffix(".weight")] = encode(projection, stored_as)
    return stored


def variant(folder, name, add=(), drop=()):
    """Copy a checkpoint, with other tensors."""
    tensors = {key: each for key, each in load_file(folder / "model.safetensors").items() if key not in drop}
    copy = folder.parent / f"variant-{name}"
    copy.mkdir()
    shutil.copy(folder / "config.json", copy)
    save_file({key: each.clone() for key, each in (tensors | dict(add)).items()}, copy / "model.safetensors")
    return copy


def assert_refused(outcome, pattern):
    assert isinstance(outcome, Refused), f"it loaded, and should have been refused for {pattern}"
    assert re.search(pattern, str(outcome)), outcome


# Embeddings.


@server
def test_an_fp8_embedding_gets_its_scale(engines, tmp_path):
    model = Model.of("qwen3_moe", tmp_path)
    stored = {name: encode(each, Format.GPTQ) for name, each in model.int4_experts().items()}
    codes, scales, model.tensors[f"{EMBEDDING}.weight"] = in_fp8(model.tensors[f"{EMBEDDING}.weight"], 1)
    stored[EMBEDDING] = {"weight": codes, "weight_scale": scales}
    folder = model.write(quantization_config(Format.GPTQ, GROUP), stored)
    model.assert_matches(engines.answers(folder, checked=False, kernels=["experts"]))


@server
def test_an_int4_embedding_and_cache_scales_by_head_run(engines, tmp_path):
    model = Model.of("qwen3_moe", tmp_path)
    stored = {name: encode(each, Format.SYMMETRIC) for name, each in model.int4_experts().items()}
    stored |= in_int4(model, ("embed_tokens",), Format.SYMMETRIC)
    config = quantization_config(Format.SYMMETRIC, GROUP)
    config["config_groups"]["experts"]["targets"].append("Embedding")
    config["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "attn_head"}
    by_head = {"k_scale": [0.01, 0.02], "v_scale": [0.04, 0.03], "q_scale": [0.01, 0.02, 0.03, 0.04]}
    for index in range(2):
        stored[f"model.layers.{index}.self_attn"] = {n: torch.tensor(v).view(-1, 1, 1) for n, v in by_head.items()}
    folder = model.write(config, stored)
    model.assert_matches(engines.answers(folder, checked=False, kernels=["experts"], kv_cache_dtype="float16"))
    largest = {f"model.layers.{i}.self_attn.{n}": torch.tensor([max(v)]) for i in (0, 1) for n, v in by_head.items()}
    smallest = largest | {"model.layers.1.self_attn.v_scale": torch.tensor([0.03])}
    loads = engines.loads([folder, variant(folder, "largest", largest), variant(folder, "smallest", smallest)])
    assert loads[0] == loads[1] != loads[2]


def stored_embedding(kind):
    """Return a config, tensors, and the table that they stand for."""
    generator = torch.Generator().manual_seed(0)
    if isinstance(kind, Format):
        table = random_projection(4104, 64, GROUP, make_checkpoint.is_symmetric(kind), generator)
        return everything(quantization_config(kind, GROUP)), encode(table, kind), table.dense()
    if kind == "nvfp4":
        codes, scales, overall, values = random_nvfp4(40, 64)
        return NVFP4, {"weight": codes, "weight_scale": scales, "weight_scale_2": overall}, values
    weight = torch.randn(2, 16, 4, 16, generator=generator)
    codes, scales, values = in_fp8(weight, (1, 3) if kind == "fp8-block" else (0, 1, 2, 3))
    scale = {"weight_scale_inv": scales.squeeze()} if kind == "fp8-block" else {"weight_scale": scales.squeeze()}
    config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    return config, {"weight": codes.view(32, 64)} | scale, values.view(32, 64)


def unpacked(config, stored):
    method = config["quant_method"]
    checkpoint = Checkpoint(method, config, layers.dtypes({f"{EMBEDDING}.{n}": each for n, each in stored.items()}))
    return embedding.unpack(EMBEDDING, stored, checkpoint.linear, torch.float32)


@pytest.mark.parametrize("kind", [*Format, "fp8-tensor", "fp8-block", "nvfp4"])
def test_an_embedding_is_unpacked_exactly(kind):
    config, stored, values = stored_embedding(kind)
    torch.testing.assert_close(unpacked(config, stored).double(), values.double(), rtol=3e-7, atol=0)


def test_an_embedding_without_its_scale_or_with_a_strange_one_is_refused():
    _, stored, _ = stored_embedding("fp8-tensor")
    with pytest.raises(CheckpointError, match="embed_tokens: the checkpoint lacks weight_scale"):
        unpacked(FP8, {"weight": stored["weight"]})
    with pytest.raises(CheckpointError, match=r"embed_tokens: weight_scale has shape \[3\]"):
        unpacked(FP8, stored | {"weight_scale": torch.ones(3)})


# Models that rewrite tensors as they load.


@server
@pytest.mark.parametrize(
    "stored_as", [Format.GPTQ, *(pytest.param(f, marks=slow) for f in (Format.ASYMMETRIC, Format.AWQ))]
)
def test_llama4_with_quantised_q_and_k(engines, tmp_path, stored_as):
    model = Model.of("llama4_text", tmp_path)
    stored = in_int4(model, ("q_proj", "k_proj", "v_proj"), stored_as)
    generator, stacks = torch.Generator().manual_seed(2), [name for name in model.tensors if ".experts." in name]
    for name in stacks:
        block, _, stack = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
        for expert in range(EXPERTS):
            for part, weight in zip(parts, model.tensors[name][expert].T.chunk(len(parts)), strict=True):
                each = random_projection(*weight.shape, GROUP, make_checkpoint.is_symmetric(stored_as), generator)
                weight.copy_(each.dense())
                stored[f"{block}.{expert}.{part}"] = encode(each, stored_as)
    folder = model.write(everything(quantization_config(stored_as, GROUP), head=False), stored, stacks)
    model.assert_matches(engines.answers(folder, checked=False, kernels=BOTH, hf_overrides=UNCHUNKED))


def test_llama4_is_refused_by_name_where_vllm_would_load_such_a_layer(plugin):
    from vllm.model_executor.models.llama4 import Llama4ForCausalLM

    from vllm_rdna_moe.plugin.rewritten import _leave_rows_to_our_loader

    model = SimpleNamespace(get_submodule=lambda _: SimpleNamespace(quant_method=object()))
    stock, name = Llama4ForCausalLM.permute_qk_weight_for_rotary, "model.layers.0.self_attn.k_proj.qweight"
    with pytest.raises(CheckpointError, match=f"{name}: Llama 4 reorders the rows"):
        _leave_rows_to_our_loader(stock, model, name, torch.zeros(32, 128, dtype=torch.int32))


class Rewriting(torch.nn.Module):
    """A model that reverses the rows of the tensors that it knows by name, as a later vLLM's might."""

    def __init__(self, projection, known):
        super().__init__()
        self.proj, self.known = projection, known

    def load_weights(self, weights):
        from vllm.model_executor.models.utils import AutoWeightsLoader

        rewritten = ((name, each.flip(0) if name.endswith(self.known) else each) for name, each in weights)
        return AutoWeightsLoader(self).load_weights(rewritten)


@pytest.mark.parametrize(
    ("stored_as", "known", "overlooked"),
    [
        (Format.GPTQ, (".weight",), "qweight"),
        (Format.SYMMETRIC, (".weight",), "weight_packed"),
        (Format.W4A8, (".weight",), "weight_scale"),
        (Format.ASYMMETRIC, (".weight", ".weight_packed", ".weight_scale"), "weight_zero_point"),
        (Format.SYMMETRIC, (".weight", ".weight_packed", ".weight_scale"), None),
        (Format.GPTQ, (".norm.weight",), None),
    ],
)
def test_any_model_that_rewrites_only_some_of_a_projections_tensors_is_refused(
    stock_vllm, stored_as, known, overlooked
):
    from vllm.model_executor.layers.linear import ReplicatedLinear

    from tests.plugin.dense import Rank
    from vllm_rdna_moe.plugin import audit, families
    from vllm_rdna_moe.plugin import load_weights as stream

    families.install(["linear"])
    weights = random_projection(64, 64, GROUP, make_checkpoint.is_symmetric(stored_as), torch.Generator())
    files = {f"proj.{name}": each for name, each in encode(weights, stored_as).items()}
    rank = Rank(everything(quantization_config(stored_as, GROUP)), files=files)
    model = Rewriting(rank.build(ReplicatedLinear, 64, 64, bias=False, prefix="proj"), known)
    load = stream.CheckedLoad(model, audit.Role(SimpleNamespace(), is_draft=True), rank.quant_config, torch.half)
    with rank.current():
        if overlooked:
            with pytest.raises(CheckpointError, match=rf"proj\.{overlooked}: Rewriting rewrites this projection"):
                load(files.items())
        else:
            assert "proj.scales" in (loaded := load(files.items())) or "proj.weight_scale" in loaded


# Experts in stacks.


def stacked(model, store):
    """Store each stack of experts through `store`, which returns tensors by what follows the stack's name."""
    stacks, stored = [name for name, each in model.tensors.items() if each.ndim == 3], {}
    for name in stacks:
        parts, model.tensors[name] = store(model.tensors[name])
        module, _, leaf = name.rpartition(".")
        stored.setdefault(module, {}).update({leaf + suffix: each for suffix, each in parts.items()})
    assert len(stacks) == 4
    return stored, stacks


def modelopt_fp8(weight):
    codes, scale, values = in_fp8(weight, (0, 1, 2))
    return {"": codes, "_weight_scale": scale.reshape(()), "_input_scale": torch.tensor(0.1)}, values


def modelopt_nvfp4(weight):
    codes, scales, overall, values = random_nvfp4(*weight.mT.shape, seed=weight.shape[1])
    parts = {"": codes.mT, "_weight_scale": scales.mT, "_weight_scale_2": overall, "_input_scale": torch.tensor(0.1)}
    return parts, values.mT


def fp8_by_channel(weight):
    codes, scales, values = in_fp8(weight, 2)
    return {"": codes, "_scale": scales}, values


def by_channel_config():
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"}
    groups = {"all": {"targets": ["Linear", "GraniteMoeParallelExperts"], "weights": weights}}
    return quantization_config(Format.SYMMETRIC, GROUP) | {"format": "float-quantized", "config_groups": groups}


@server
@pytest.mark.parametrize(
    ("model_type", "config", "store"),
    [
        ("llama4_text", FP8, modelopt_fp8),
        pytest.param("llama4_text", NVFP4, modelopt_nvfp4, marks=slow),
        ("granitemoe", by_channel_config(), fp8_by_channel),
    ],
    ids=["llama4-fp8", "llama4-nvfp4", "granite-fp8"],
)
def test_experts_in_stacks_with_their_scales(engines, tmp_path, model_type, config, store):
    model = Model.of(model_type, tmp_path)
    folder = model.write(config, *stacked(model, store))
    model.assert_matches(engines.answers(folder, checked=False, kernels=["experts"], hf_overrides=UNCHUNKED))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", [0, 1])
def test_an_nvfp4_stack_loads_as_its_experts_would_one_by_one(plugin, transposed, rank):
    single, stacks, overall = {}, {}, 1 + torch.arange(EXPERTS * 3.0).view(EXPERTS, 3)
    for stack, names, shape in (("gate_up_proj", ("gate", "up"), (256, 256)), ("down_proj", ("down",), (256, 128))):
        codes, scales, *_ = random_nvfp4(EXPERTS, *shape)
        own = overall[:, :2] if len(names) == 2 else overall[:, 2:]
        stacks |= {stack: codes, f"{stack}_weight_scale": scales}
        for expert in range(EXPERTS):
            for index, name in enumerate(names):
                parts = {"weight": codes[expert], "weight_scale": scales[expert]}
                parts = {part: each.chunk(len(names))[index] for part, each in parts.items()}
                parts["weight_scale_2"] = own[expert, index]
                single |= {f"{expert}.{name}_proj.{part}": each for part, each in parts.items()}
        stacks |= {f"{stack}_weight_scale_2": own.squeeze(), f"{stack}_input_scale": torch.ones(())}
    stacks = {name: each.mT if transposed and each.ndim == 3 else each for name, each in stacks.items()}
    options = {"ranks": 2, "rank": rank, "is_fused_checkpoint_transposed": transposed}
    expected, found = (layers.load(layers.build(NVFP4, **options), each).state_dict() for each in (single, stacks))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


# Unused and missing tensors.

HARMLESS = {
    "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32),
    "model.layers.1.self_attn.o_proj.bias": torch.zeros(HIDDEN).half(),
    "model.layers.1.self_attn.k_scale": torch.ones(()),
}
SUFFIXES = ("weight", "bias", "weight_scale", "scales", "qweight", "gain", "pre_quant_scale", "lora_A.weight")


def mutations(tensors, count, seed):
    """Yield tensors to add and names to drop. Each kind of tensor is as likely to be picked as any other."""
    draw, kinds = random.Random(seed), {}
    for name in sorted(tensors):
        kinds.setdefault(re.sub(r"\d+", "", name), []).append(name)
    for index in range(count):
        name = draw.choice(kinds[draw.choice(sorted(kinds))])
        module, parts, place = name.rpartition(".")[0], name.split("."), draw.randrange(name.count(".") + 1)
        parts[place] = "7" if parts[place].isdecimal() else draw.choice([f"{parts[place]}_2", f"old_{parts[place]}"])
        others = [f"{module}.{draw.choice(SUFFIXES)}", ".".join(parts)]
        other = draw.choice([each for each in others if each not in tensors])
        added = {other: tensors[name] if draw.random() < 0.5 else torch.full((1,), 2.0)}
        yield [({}, [name]), (added, []), ({other: tensors[name]}, [name])][index % 3]


@server
@pytest.mark.parametrize(
    ("family", "stored_as", "count"),
    [
        (Family.QWEN3, Format.GPTQ, 45),
        (Family.GLM4, Format.AWQ, 3),  # vLLM's own loader of it has no place for the KV cache's scale.
        *(pytest.param(family, each, 90, marks=slow) for family in Family for each in (Format.ASYMMETRIC, Format.AWQ)),
    ],
)
def test_a_checkpoint_with_a_tensor_dropped_added_or_renamed_is_right_or_refused(
    engines, tmp_path, family, stored_as, count
):
    folder = make_checkpoint.write(tmp_path / "whole", family, stored_as)
    changes = [(HARMLESS, []), *mutations(load_file(folder / "model.safetensors"), count, seed=0)]
    whole, harmless, *outcomes = engines.loads([folder, *(variant(folder, i, *each) for i, each in enumerate(changes))])
    assert not isinstance(whole, Refused), whole
    assert harmless == whole
    for (added, dropped), outcome in zip(changes[1:], outcomes, strict=True):
        if not isinstance(outcome, Refused):  # Only a tensor that repeats the config may come or go.
            assert outcome == whole, (list(added), dropped)
            assert all(name.endswith(("g_idx", "qzeros", "weight_shape")) for name in (*added, *dropped))


@server
def test_what_vllm_passes_over_is_refused_by_name(engines, tmp_path):
    folder, layer = make_checkpoint.write(tmp_path / "whole"), "model.layers.1"
    cases = {
        rf"{layer}\.input_layernorm\.weight_scale: nothing": (
            {f"{layer}.input_layernorm.weight_scale": torch.ones(1)},
            [],
        ),
        r"o_proj\.bias: nothing would use": ({f"{layer}.self_attn.o_proj.bias": torch.ones(HIDDEN)}, []),
        r"embed_tokens\.weight_scale: the embedding cannot": ({f"{EMBEDDING}.weight_scale": torch.ones(1)}, []),
        r"qkv_proj\.weight: the checkpoint lacks one of": ({}, [f"{layer}.self_attn.k_proj.weight"]),
        r"q_norm\.weight: the checkpoint lacks this": ({}, [f"{layer}.self_attn.q_norm.weight"]),
        r"lm_head\.weight: the checkpoint lacks this": ({}, ["lm_head.weight"]),
    }
    outcomes = engines.loads([variant(folder, index, *each) for index, each in enumerate(cases.values())])
    for pattern, outcome in zip(cases, outcomes, strict=True):
        assert_refused(outcome, pattern)


@server
def test_a_draft_head_is_audited_when_it_runs_and_passed_over_when_not(engines, tmp_path):
    folder, head = make_checkpoint.write(tmp_path / "whole", Family.GLM4, Format.GPTQ, layers=3), "model.layers.2"
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (HIDDEN,)) | {"eh_proj": (HIDDEN, 2 * HIDDEN)}
    own = {f"{head}.{name}.weight": torch.ones(shape).half() for name, shape in shapes.items()}
    folders = [
        variant(folder, "right", own),
        variant(folder, "added", own | {f"{head}.enorm.bias": torch.ones(HIDDEN)}),
        variant(folder, "dropped", own, [f"{head}.self_attn.o_proj.weight"]),
        variant(folder, "unrouted", own, [f"{head}.mlp.gate.e_score_correction_bias"]),
    ]
    right, *others = engines.loads(folders)
    assert not isinstance(right, Refused), right
    assert others == [right] * 3
    right, added, dropped, unrouted = engines.loads(folders, draft=True)
    assert not isinstance(right, Refused), right
    assert_refused(added, r"enorm\.bias: nothing would use")
    assert_refused(dropped, r"o_proj\.weight: the checkpoint lacks")
    assert_refused(unrouted, r"e_score_correction_bias: the checkpoint lacks")


@server
@pytest.mark.parametrize(
    "options",
    [
        {"pipeline_parallel_size": 2},
        pytest.param({"tensor_parallel_size": 2, "enable_expert_parallel": True}, marks=slow),
    ],
    ids=["pipeline", "expert"],
)
def test_another_ranks_tensors_are_not_unused_but_one_that_no_rank_uses_is(engines, tmp_path, options):
    folder, name = make_checkpoint.write(tmp_path / "whole"), "model.layers.1.self_attn.o_proj.bias"
    for whole, added in engines.loads_on_two_ranks([folder, variant(folder, 0, {name: torch.ones(HIDDEN)})], **options):
        assert not isinstance(whole, Refused), whole
        assert_refused(added, rf"{name}: nothing would use this tensor\. ")


@server
def test_the_index_decides_against_a_16_bit_shard_beside_gptq(engines, tmp_path):
    folder = make_checkpoint.write(tmp_path / "whole", stored_as=Format.GPTQ)
    both = variant(folder, "both")
    shutil.copy(
        make_checkpoint.write(tmp_path / "wide", stored_as=None, seed=1) / "model.safetensors", both / "old.safetensors"
    )
    index = {"weight_map": dict.fromkeys(load_file(both / "model.safetensors"), "model.safetensors")}
    (both / "model.safetensors.index.json").write_text(json.dumps(index))
    alone, beside = engines.loads([folder, both])
    assert beside == alone and not isinstance(alone, Refused)


@server
def test_of_two_copies_of_a_tensor_the_indexs_is_loaded_and_with_no_index_they_must_agree(engines, tmp_path):
    folder = make_checkpoint.write(tmp_path / "whole", stored_as=Format.GPTQ)
    tensors, own = load_file(folder / "model.safetensors"), "model.norm.weight"
    twice = ("model.layers.0.self_attn.o_proj.weight", "model.layers.1.mlp.experts.1.up_proj.scales")

    def with_copies(name, shard, factor, indexed):
        copy = variant(folder, name, drop=[own])
        save_file({own: tensors[own]} | {each: tensors[each] * factor for each in twice}, copy / shard)
        if indexed:
            index = {"weight_map": dict.fromkeys(tensors, "model.safetensors") | {own: shard}}
            (copy / "model.safetensors.index.json").write_text(json.dumps(index))
        return copy

    whole, *same, undecided = engines.loads(
        [
            folder,
            with_copies("stale-first", "a.safetensors", factor=2, indexed=True),
            with_copies("stale-last", "z.safetensors", factor=2, indexed=True),
            with_copies("equal", "z.safetensors", factor=1, indexed=False),
            with_copies("different", "z.safetensors", factor=2, indexed=False),
        ]
    )
    assert same == [whole] * 3 and not isinstance(whole, Refused)
    assert_refused(undecided, r"o_proj\.weight: model\.safetensors and z\.safetensors hold different copies")


@pytest.mark.parametrize(
    ("dropped", "is_refused"),
    [
        ("talker.proj.weight", False),
        ("proj.input_quantizer._amax", False),
        ("proj.input_quantizer._pre_quant_scale", True),
        ("proj.bias", True),
    ],
)
def test_a_model_may_drop_a_module_by_name_but_no_tensor_of_one_that_runs(plugin, monkeypatch, dropped, is_refused):
    from vllm.model_executor.models.utils import WeightsMapper

    from vllm_rdna_moe.plugin import audit

    monkeypatch.setattr(audit, "on_any_rank", lambda names, _: names)
    ledger, role = audit.Ledger(), audit.Role(SimpleNamespace())
    watched = ((name, ledger.watch(name, torch.ones(2))) for name in ("proj.weight", dropped))
    assert [each.sum() for _, each in WeightsMapper(orig_to_new_substr={dropped: None}).apply(watched)] == [2]
    if is_refused:
        with pytest.raises(CheckpointError, match=f"{dropped}: nothing would use"):
            ledger.require_all_used(role)
    else:
        ledger.require_all_used(role)


def test_runai_streamer_reads_only_the_files_that_the_index_names(plugin, tmp_path, monkeypatch):
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import runai_streamer_loader

    files = [str(tmp_path / f"{name}.safetensors") for name in ("model-00001", "stale")]
    for file in files:
        save_file({"a.weight": torch.ones(1)}, file)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a.weight": "model-00001.safetensors"}}')
    monkeypatch.setattr(runai_streamer_loader, "list_safetensors", lambda path: files)  # Its library is an extra.
    loader = runai_streamer_loader.RunaiModelStreamerLoader(LoadConfig(load_format="runai_streamer"))
    assert loader._prepare_weights(str(tmp_path), None) == files[:1]


@server
def test_experts_that_another_stage_loads_itself_are_not_unused(engines, tmp_path):
    """Our loader takes gpt-oss's and Granite's before the model sees them."""
    model, generator = Model.of("gpt_oss", tmp_path), torch.Generator().manual_seed(0)
    shapes = {
        "gate_proj": (INTERMEDIATE, HIDDEN),
        "up_proj": (INTERMEDIATE, HIDDEN),
        "down_proj": (HIDDEN, INTERMEDIATE),
    }
    stored = {
        f"model.layers.{layer}.mlp.experts.{expert}.{name}": {
            **encode(random_projection(*shape, GROUP, True, generator), Format.SYMMETRIC),
            "bias": torch.ones(shape[0]).half(),
        }
        for layer in range(2)
        for expert in range(EXPERTS)
        for name, shape in shapes.items()
    }
    stacks = [name for name in model.tensors if ".experts." in name]
    folder = model.write(quantization_config(Format.SYMMETRIC, GROUP), stored, without=stacks)
    for (loaded,) in engines.loads_on_two_ranks([folder], pipeline_parallel_size=2):
        assert not isinstance(loaded, Refused), loaded
