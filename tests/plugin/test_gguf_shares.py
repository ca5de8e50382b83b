"""Each card's share of a GGUF file's layers, built by vLLM one rank at a time, against the `gguf` package's values."""

from types import SimpleNamespace

import pytest
import torch

from tests.plugin import layers
from tests.plugin.dense import Rank, inputs, random
from tests.plugin.layers import assert_close
from vllm_rdna_moe.checkpoints.files import Files
from vllm_rdna_moe.checkpoints.gguf import METHOD, GgufError
from vllm_rdna_moe.checkpoints.gguf.architectures import Model, Source
from vllm_rdna_moe.reference.blocks import dequantize_blocks, random_blocks
from vllm_rdna_moe.weights.blocks import Blocks

pytestmark = pytest.mark.usefixtures("plugin")
LAYER, HIDDEN = "model.layers.0", 256
PLAIN = {"fp32": torch.float32, "fp16": torch.half, "bf16": torch.bfloat16}


class File:
    """Tensors by their names in a checkpoint, and vLLM's config for a file that holds them."""

    def __init__(self, **tensors):
        """Each is given as its format and its shape."""
        self.sources, self.values = {}, {}
        for seed, (name, (format, *shape)) in enumerate(tensors.items()):
            if format in PLAIN:
                stored = random(*shape, dtype=PLAIN[format], seed=seed)
                self.values[name] = stored.double()
            else:
                stored = Blocks(format, random_blocks(format, shape, torch.Generator().manual_seed(seed)))
                self.values[name] = dequantize_blocks(format, stored.data)
            self.sources[name] = Source(name, format, tuple(shape), lambda stored=stored: stored)

    def quant_config(self, module):
        from vllm_rdna_moe.plugin.gguf import file
        from vllm_rdna_moe.plugin.gguf.quant_config import GgufConfig

        def full(name):
            return f"{module}{name.removesuffix('_bias')}.{'bias' if name.endswith('_bias') else 'weight'}"

        self.tensors = {full(name): source for name, source in self.sources.items()}
        files = Files({name: source.format for name, source in self.tensors.items()})
        fused = {"in_proj_qkvz": ["in_proj_qkv", "in_proj_z"]}
        opened = file.File("tiny.gguf", Model({"num_hidden_layers": 1}, self.tensors), files, fused)
        return type("Config", (GgufConfig,), {"file": opened})({"name": "tiny.gguf"})

    def rank(self, module=f"{LAYER}.", **options):
        rank = Rank(quantization=METHOD, **options)
        rank.config.quant_config = rank.quant_config = self.quant_config(module)
        return rank

    def load(self, rank, **modules):
        """Return the bytes that the layers took before their weights were read, and after."""
        from vllm_rdna_moe.plugin.families import weight_bytes

        before = weight_bytes(torch.nn.ModuleDict(modules))
        for module in modules.values():
            module.rdna_moe_claim.open(self.tensors)
        rank.finish(**modules)
        assert weight_bytes(torch.nn.ModuleDict(modules)) == before

    def outputs(self, ranks, kind, *sizes, leaf, x, dtype=torch.half, **options):
        """Return each rank's output."""
        found = []
        for number in range(ranks):
            rank = self.rank(ranks=ranks, rank=number, dtype=dtype)
            self.layer = rank.build(kind, *sizes, prefix=f"{LAYER}.{leaf}", bias=False, **options)
            self.load(rank, layer=self.layer)
            found.append(rank.run(self.layer, x).double())
        return found


def test_q_k_and_v_keep_their_types_where_ranks_outnumber_the_kv_heads():
    from vllm.model_executor.layers.linear import QKVParallelLinear

    file = File(q_proj=("q4_k", 128, HIDDEN), k_proj=("q4_k", 64, HIDDEN), v_proj=("q6_k", 64, HIDDEN))
    x = inputs(2, HIDDEN)
    q, k, v = ((x.double() @ values.T).split(32, 1) for values in file.values.values())
    for rank, y in enumerate(file.outputs(4, QKVParallelLinear, HIDDEN, 32, 4, 2, leaf="qkv_proj", x=x)):
        assert_close(y, torch.cat([q[rank], k[rank // 2], v[rank // 2]], dim=1))
    assert file.layer.quant_method.stored == "q4_k, q6_k"


def test_a_layer_with_no_values_of_its_own_uses_its_keys():
    from vllm.model_executor.layers.linear import QKVParallelLinear

    file, x = File(q_proj=("q4_k", 32, HIDDEN), k_proj=("q6_k", 16, HIDDEN)), inputs(2, HIDDEN)
    (y,) = file.outputs(1, QKVParallelLinear, HIDDEN, 16, 2, 1, leaf="qkv_proj", x=x)
    assert_close(y, x.double() @ torch.cat([file.values[name] for name in ("q_proj", "k_proj", "k_proj")]).T)


def test_one_tensor_that_holds_three_projections_is_split_by_each():
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear

    file, x = File(in_proj_qkv=("q4_k", 128, HIDDEN), in_proj_z=("q6_k", 64, HIDDEN)), inputs(2, HIDDEN)
    sizes = [32, 32, 64, 64]
    whole = (x.double() @ torch.cat(list(file.values.values())).T).split(sizes, 1)
    for rank, y in enumerate(file.outputs(2, MergedColumnParallelLinear, HIDDEN, sizes, leaf="in_proj_qkvz", x=x)):
        assert_close(y, torch.cat([part.chunk(2, 1)[rank] for part in whole], dim=1))


@pytest.mark.parametrize(("format", "width"), [("q4_k", 256), ("q8_0", 96)], ids=["a block", "a run of 32"])
def test_shares_of_reordered_inputs_may_end_inside(format, width):
    from vllm.model_executor.layers.linear import RowParallelLinear

    file, x = File(out_proj=(format, 32, width)), inputs(2, width)
    runs = tuple(range(start, start + 32) for start in reversed(range(0, width, 32)))
    file.sources["out_proj"] = file.sources["out_proj"].columns(*runs)
    values = file.values["out_proj"][:, [k for run in runs for k in run]]
    parts = file.outputs(2, RowParallelLinear, width, 32, leaf="out_proj", x=x, input_is_parallel=False)
    for y, some_x, some_values in zip(parts, x.double().chunk(2, 1), values.chunk(2, 1), strict=True):
        assert_close(y, some_x @ some_values.T)
    assert bool(file.layer.quant_method.input_padding) == (width == 96)


def test_f16_is_not_rounded_in_a_bf16_model_and_the_models_own_dtype_is_an_ordinary_layer():
    from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

    file = File(proj=("fp16", 32, HIDDEN), own=("bf16", 32, HIDDEN), wide=("fp32", 32, HIDDEN))
    x = inputs(2, HIDDEN, torch.bfloat16)
    (y,) = file.outputs(1, ReplicatedLinear, HIDDEN, 32, leaf="proj", x=x, dtype=torch.bfloat16)
    assert torch.equal(file.layer.weight.double(), file.values["proj"])
    assert_close(y, x.double() @ file.values["proj"].T, 4e-3)  # The output is bf16.
    for leaf in ("own", "wide"):
        layer = file.rank(dtype=torch.bfloat16).build(ReplicatedLinear, HIDDEN, 32, prefix=f"{LAYER}.{leaf}")
        assert type(layer.quant_method) is UnquantizedLinearMethod


def test_a_gate_keeps_its_type_though_its_model_asks_no_quantiser():
    from vllm.model_executor.layers.fused_moe import GateLinear

    file, x = File(**{"block_sparse_moe.router.layer": ("q8_0", 4, HIDDEN)}), inputs(2, HIDDEN)
    rank = file.rank()
    with rank.current():
        gate = GateLinear(HIDDEN, 4, out_dtype=torch.float32, prefix=f"{LAYER}.block_sparse_moe.gate")
    file.load(rank, gate=gate)
    (values,), y = file.values.values(), rank.run(gate, x)
    assert y.dtype == torch.float32 and gate.quant_method.stored == "q8_0"
    assert_close(y, x.double() @ values.T)


def vocabulary(file, tied, **options):
    """Build an embedding as most models do, with no name and no quantiser, and a head."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

    rank, tokens = file.rank("", **options), len(file.values["model.embed_tokens"])
    with rank.current():
        embedding, head = VocabParallelEmbedding(tokens, HIDDEN), ParallelLMHead(tokens, HIDDEN, prefix="lm_head")
    file.load(rank, embed_tokens=embedding, lm_head=head.tie_weights(embedding) if tied else head)
    return rank, embedding, head


@pytest.mark.parametrize("format", ["q6_k", "fp16"])
def test_a_padded_vocabulary_over_two_ranks_whose_head_shares_the_embeddings_bytes(format, log):
    file, x, ids = File(**{"model.embed_tokens": (format, 100, HIDDEN)}), inputs(2, HIDDEN), torch.arange(100)
    values, rows, logits = file.values["model.embed_tokens"], 0, []
    for number in range(2):
        rank, embedding, head = vocabulary(file, tied=True, ranks=2, rank=number)
        assert head.weight is embedding.weight
        with torch.compiler.set_stance("force_eager"):
            rows += rank.run(embedding, ids)
        logits.append(rank.run(head.quant_method.apply, head, x))
    assert torch.equal(rows, values.float().half())
    assert_close(torch.cat(logits, dim=1).double(), torch.nn.functional.pad(x.double() @ values.T, (0, 28)))
    assert f"linear on gfx1030 (emulated): 2 x {format}; self-check passed" in log.text


@pytest.mark.parametrize("format", ["q8_0", "q6_k"])
def test_a_draft_gets_an_int4_copy_of_a_head_in_8_bits_and_reads_a_smaller_head_itself(format, log):
    from vllm.model_executor.model_loader import base_loader
    from vllm.v1.worker.gpu.spec_decode.eagle import utils

    file = File(**{"model.embed_tokens": ("q6_k", 64, HIDDEN), "lm_head": (format, 64, HIDDEN)})
    (rank, _, head), draft, x = vocabulary(file, tied=False), torch.nn.Module(), inputs(2, HIDDEN)
    draft.rdna_moe_is_draft = True
    with rank.current():
        base_loader.process_weights_after_loading(draft, rank.model_config, torch.device("cpu"))
        shared = utils.share_target_lm_head(draft, head, None)
    assert (shared is head) == (format == "q6_k") == ("since that is in q6_k already" in log.text)
    # Each of so few tokens is the best of its column, and so is scored again with the file's own row.
    assert_close(rank.run(shared.quant_method.apply, shared, x), x.double() @ file.values["lm_head"].T)


def test_a_layer_that_cannot_be_taken_stops_the_start():
    from vllm.model_executor.layers.linear import ReplicatedLinear

    file, prefix = File(proj=("q4_k", 32, HIDDEN)), f"{LAYER}.proj"
    with pytest.raises(GgufError, match=rf"weights of \[32, 256\] for {prefix}, which needs \[64, 256\]"):
        file.rank().build(ReplicatedLinear, HIDDEN, 64, prefix=prefix)
    with pytest.raises(GgufError, match=f"only on our kernels, which cannot take {prefix}: --linear-backend triton"):
        file.rank(engine={"kernel_config.linear_backend": "triton"}).build(ReplicatedLinear, HIDDEN, 32, prefix=prefix)
    with pytest.raises(GgufError, match=f"cannot take {layers.NAME}: it needs gate_proj.weight.*the file has none"):
        layers.build(file.quant_config(""))
    with pytest.raises(GgufError, match="a head of its own"):
        vocabulary(File(**dict.fromkeys(("model.embed_tokens", "lm_head"), ("q6_k", 64, HIDDEN))), tied=True)


def test_where_linear_is_off_by_default_it_still_serves_the_files_quantised_layers(log):
    from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

    from vllm_rdna_moe.plugin import families

    del families._on["linear"]
    assert families._install_gguf(wanted=("experts", "router")) is None
    file = File(proj=("q4_k", 32, HIDDEN), own=("fp16", 32, HIDDEN))
    rank = file.rank()
    ours, plain = (rank.build(ReplicatedLinear, HIDDEN, 32, prefix=f"{LAYER}.{leaf}") for leaf in file.sources)
    model = torch.nn.ModuleList([ours, plain])
    with rank.current():
        families.adopt(model, rank.model_config)
    families.finish(model, families.describe(model, rank.model_config), torch.device("cpu"))
    assert "linear on gfx1030 (emulated): 1 x q4_k; self-check passed" in log.text and "left" not in log.text
    assert type(plain.quant_method) is UnquantizedLinearMethod


EXPERT_PARALLEL = {"parallel_config.enable_expert_parallel": True}


@pytest.mark.parametrize(
    ("formats", "engine", "shares"),
    [
        pytest.param(("q4_k", "q6_k", "q8_0"), {}, [(5, 64), (5, 32)], id="uneven"),
        pytest.param(("q4_k", "q6_k", "q8_0"), EXPERT_PARALLEL, [(3, 96), (2, 96)], id="expert-parallel"),
        pytest.param(("fp16", "fp16", "fp16"), {}, [(5, 64), (5, 32)], id="16-bit", marks=pytest.mark.slow),
    ],
)
def test_experts_with_biases_over_two_ranks(formats, engine, shares, log):
    from vllm_rdna_moe.plugin.families import weight_bytes

    shapes = {"gate_proj": (96, HIDDEN), "up_proj": (96, HIDDEN), "down_proj": (HIDDEN, 96)}
    stacks = {name: (format, 5, *shape) for format, (name, shape) in zip(formats, shapes.items(), strict=True)}
    file = File(**stacks, **{f"{name}_bias": ("fp32", 5, shape[0]) for name, shape in shapes.items()})
    config, ranks = file.quant_config(f"{layers.NAME}."), []
    for rank in range(2):
        layer = layers.build(config, 5, HIDDEN, 96, ranks=2, rank=rank, engine=engine, has_bias=True)
        layer.rdna_moe_claim.open(file.tensors)
        before = weight_bytes(layer)
        ranks.append(layers.finish(layer))
        assert weight_bytes(layer) == before
    assert [(each.quant_method.shard.experts, each.quant_method.shard.intermediate) for each in ranks] == shares
    assert f": {'/'.join(sorted(set(formats))).upper()}, fp32 epilogue" in log.text

    def project(name, x):
        return torch.einsum("tsoi,tsi->tso", file.values[name][ids], x) + file.values[f"{name}_bias"][ids]

    x, weights, ids = layers.batch(SimpleNamespace(hidden=HIDDEN, count=5))
    each = x.double()[:, None].expand(-1, 2, -1)
    outputs = project("down_proj", layers.swiglu(project("gate_proj", each), project("up_proj", each)))
    assert_close(layers.run(ranks, x, weights, ids), (outputs * weights[..., None]).sum(1))
