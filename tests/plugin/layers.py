"""Expert layers built and loaded by vLLM's own code, one rank at a time, and an fp64 reference to hold them to."""

import contextlib
import copy
from dataclasses import dataclass, field
from unittest import mock

import safetensors.torch
import torch

from tools.make_checkpoint import Format, encode, is_symmetric, quantization_config, random_projection

NAME = "model.layers.0.mlp.experts"
TOLERANCE = 1e-3  # Of each row, for fp16 with the fp32 epilogue.


class LeftToVllm(Exception):
    """vLLM was left to choose the layer's method."""


def swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


@dataclass
class Experts:
    """A layer as a checkpoint has it."""

    stored_as: Format = Format.SYMMETRIC
    count: int = 4
    hidden: int = 256
    intermediate: int = 128
    group: int = 32
    gated: bool = True
    has_bias: bool = False
    seed: int = 0
    projections: dict = field(init=False, default_factory=dict)
    biases: dict = field(init=False, default_factory=dict)

    def __post_init__(self):
        generator = torch.Generator().manual_seed(self.seed)
        shapes = dict.fromkeys(self.names[:-1], (self.intermediate, self.hidden))
        for expert in range(self.count):
            for name, shape in (shapes | {"down_proj": (self.hidden, self.intermediate)}).items():
                key = f"{expert}.{name}"
                self.projections[key] = random_projection(*shape, self.group, is_symmetric(self.stored_as), generator)
                if self.has_bias:
                    self.biases[key] = torch.randn(shape[0], generator=generator).half()

    @property
    def names(self):
        return ("gate_proj", "up_proj", "down_proj")[not self.gated :]

    @property
    def config(self):
        return quantization_config(self.stored_as, self.group)

    def tensors(self):
        stored = {key: encode(projection, self.stored_as) for key, projection in self.projections.items()}
        weights = {f"{key}.{part}": tensor for key, parts in stored.items() for part, tensor in parts.items()}
        return weights | {f"{key}.bias": bias for key, bias in self.biases.items()}

    def in_16_bits(self):
        """Return the tensors of a checkpoint that is not quantised."""
        return {f"{key}.weight": projection.dense().half() for key, projection in self.projections.items()}

    def expected(self, x, weights, ids, activation=swiglu):
        def project(key, values):
            return self.projections[key].dense() @ values + self.biases.get(key, 0)

        y = torch.zeros(x.shape, dtype=torch.double)
        for token, slot in (ids >= 0).nonzero().tolist():
            *first, down = (f"{ids[token, slot]}.{name}" for name in self.names)
            y[token] += weights[token, slot] * project(
                down, activation(*(project(k, x[token].double()) for k in first))
            )
        return y

    def build(self, config=None, **options):
        names = {} if self.gated else {"ckpt_names": ("up_proj", "down_proj", None)}
        sizes = (self.count, self.hidden, self.intermediate)
        return build(config or self.config, *sizes, has_bias=self.has_bias, **names, **options)

    def load(self, tensors=None, **options):
        return load(self.build(**options), tensors or self.tensors())


def vllm_quant_config(stored, method=None, files=None):
    """Return vLLM's config for a `quantization_config`, as if the checkpoint's files held the tensors in `files`."""
    from vllm.model_executor.layers.quantization import get_quantization_config

    from vllm_rdna_moe.checkpoints import Checkpoint

    if stored is None:
        return None
    method = method or stored["quant_method"].replace("auto-round", "inc")
    if method == "modelopt":
        method += {"NVFP4": "_fp4", "W4A16_NVFP4": "_fp4", "MIXED_PRECISION": "_mixed"}.get(stored["quant_algo"], "")
    config = get_quantization_config(method).from_config(copy.deepcopy(stored))
    if method != "moe_wna16":
        config.rdna_moe_checkpoint = Checkpoint(method, stored, dtypes(files or {}))
    return config


def dtypes(tensors):
    """Return what the header of a safetensors file says of each tensor's type."""
    stored = safetensors.torch.save({name: tensor.new_empty(0) for name, tensor in tensors.items()})
    return {name: entry["dtype"] for name, entry in safetensors.deserialize(stored)}


def build(
    config,
    experts=4,
    hidden=256,
    intermediate=128,
    *,
    top_k=2,
    ranks=1,
    rank=0,
    dtype=torch.half,
    name=NAME,
    method=None,
    engine=None,
    files=None,
    **options,
):
    """Return one rank's `RoutedExperts`. `engine` holds vLLM's own settings, as in `{"load_config.device": ...}`."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory
    from vllm.model_executor.layers.fused_moe import config as moe_config

    vllm_config = VllmConfig()
    for path, value in (engine or {}).items():
        section, _, key = path.rpartition(".")
        object.__setattr__(getattr(vllm_config, section) if section else vllm_config, key, value)
    with contextlib.ExitStack() as stack:
        stack.enter_context(set_current_vllm_config(vllm_config))
        stack.enter_context(mock.patch.object(moe_config, "get_tensor_model_parallel_rank", return_value=rank))
        # vLLM refuses activations without a gate on any CPU platform, and allows them on a Radeon.
        stack.enter_context(mock.patch.object(moe_config, "current_platform"))
        runner = FusedMoEFactory(
            num_experts=experts,
            top_k=top_k,
            hidden_size=hidden,
            intermediate_size=intermediate,
            params_dtype=dtype,
            quant_config=vllm_quant_config(config, method, files) if isinstance(config, dict | None) else config,
            prefix=name,
            tp_size=ranks,
            dp_size=1,
            pcp_size=1,
            **options,
        )
    return runner.routed_experts


def load(layer, tensors):
    list(layer.load_weights(tensors.items()))
    return finish(layer)


def finish(layer, *more):
    """Do what vLLM and the plugin do to a model of these layers, whose weights are in. Return the first."""
    from vllm.utils.torch_utils import set_default_torch_dtype

    from vllm_rdna_moe.plugin import experts, families

    model = torch.nn.ModuleList([layer, *more])
    described = list(experts.HOOK.describe(model, None))
    for each in model:
        with set_default_torch_dtype(each.params_dtype):  # As vLLM's model loader has it.
            each.quant_method.process_weights_after_loading(each)
    families.finish(model, described, next(layer.parameters()).device)
    return layer


def batch(experts, tokens=4, top_k=2, dtype=torch.half):
    """Return inputs, router weights and ids that reach every one of a few experts."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(tokens, experts.hidden, generator=generator).to(dtype)
    weights = torch.rand(tokens, top_k, generator=generator).softmax(-1)
    return x, weights, (torch.arange(tokens * top_k) % experts.count).view(tokens, top_k).int()


def run(layers, x, weights, ids):
    """Return the sum of the ranks' outputs, as vLLM's all-reduce would."""
    return sum(layer.forward_modular(x, weights, ids).double() for layer in layers)


def assert_close(y, expected, tolerance=TOLERANCE):
    errors = (y - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() <= tolerance


def assert_right(experts, *layers, tokens=4, tolerance=TOLERANCE):
    inputs = batch(experts, tokens, dtype=layers[0].params_dtype)
    assert_close(run(layers, *inputs), experts.expected(*inputs), tolerance)
