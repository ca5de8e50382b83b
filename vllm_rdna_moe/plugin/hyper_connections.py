"""The hyper-connections' hook, for the model code that vLLM runs Flash-Next with on a Radeon.

A connection is taken once its weights are in. Its two projections keep their weights, in our order, and its `mix` and
`combine_and_mix` become one op. `combine` alone is one launch already, and stays vLLM's. One that a GGUF file has
quantised is taken as soon as it is built, and packs its weights from the file.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod

from ..checkpoints import Declined
from ..checkpoints.gguf import METHOD, GgufError
from ..checkpoints.gguf.architectures import Source
from ..core.checks import HALVES, TORCH_TYPES, TYPE_NAMES
from ..families.hyper_connections.cases import HyperCase
from ..families.hyper_connections.op import HyperWeights, hyper_connection, pack_down, pack_up
from ..families.hyper_connections.plan import STREAMS, HyperShape
from ..settings import KERNELS, snapshot
from ..weights.blocks import Blocks
from ..weights.formats import INT8_GROUP
from ..weights.shapes import Matrix
from . import patching
from .checkpoint import check_loading
from .decisions import Decision, count_formats
from .families import Hook, LoadedLayers, check_device, declining, weight_bytes
from .gguf.file import Claim, file_of, placeholder
from .patching import Patch

FAMILY = "hyper_connections"
_AMD_CODE = "vllm.models.qwen4_exp.amd.hyperconnection"
_CLASS = "GatedResidual"  # By name, so that no other model imports Flash-Next's code.
Pack = Callable[[HyperShape, Tensor | Blocks], Tensor]


class PackedMethod(LinearMethodBase):
    """One of a connection's projections. The packed weight takes the loaded one's name, as offloading goes by name."""

    def __init__(self, shape: HyperShape, pack: Pack) -> None:
        self._shape, self._pack = shape, pack
        self.bytes_per_weight = 1 + 2 / INT8_GROUP if shape.int8 else 2

    def create_weights(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("vLLM's own method has made the weight")

    def process_weights_after_loading(self, layer: Any) -> None:
        layer.weight = torch.nn.Parameter(self._pack(self._shape, layer.weight.data), requires_grad=False)

    def apply(self, *_: Any, **__: Any) -> Tensor:
        raise NotImplementedError("a hyper-connection's projections run only inside its own kernels")


class GgufMethod(PackedMethod):
    """A projection whose weights come straight from the file: its matrix, and for `down` the injection's rows."""

    def __init__(self, layer: Any, shape: HyperShape, pack: Pack, matrix: Matrix, sources: dict[str, Source]) -> None:
        super().__init__(shape, pack)
        self.bytes_per_weight = 0  # Its parameter has the packed size from the start.
        layer.rdna_moe_claim = Claim(sources)
        layer.weight = placeholder((matrix.nbytes,), layer.weight.device)

    def process_weights_after_loading(self, layer: Any) -> None:
        claim = layer.rdna_moe_claim
        source, *of_injection = claim.sources.values()
        weights = claim.weights(source).to(layer.weight.device)
        try:
            packed = self._pack(self._shape, weights if source.is_quantised else weights.to(self._dtype))
        except ValueError as error:
            raise GgufError.at(source.stored_name, f"it cannot be packed: {error}") from None
        layer.weight = torch.nn.Parameter(packed, requires_grad=False)
        for rows in map(claim.weights, of_injection):
            layer.injector.copy_(rows.values() if isinstance(rows, Blocks) else rows)

    @property
    def _dtype(self) -> torch.dtype:
        return TORCH_TYPES[self._shape.dtype]


def _down(connection: Any) -> Any:
    """The model's last connection leads to no block, so it has no injection."""
    return connection.input_mix_weight_down_block_inject if connection.use_combine else connection.input_mix_weight_down


def _take(connection: Any, model_config: Any) -> HyperCase:
    if type(connection).__module__ != _AMD_CODE:
        raise Declined("it is not of the model code that vLLM runs on a Radeon")
    patching.install(_MODEL_PATCHES)
    shape = _shape(connection, model_config.dtype)
    if sources := _quantised_sources(connection, model_config):
        shape = _claim(connection, shape, *sources)
    else:
        _down(connection).quant_method = PackedMethod(shape, pack_down)
        connection.input_mix_weight_up.quant_method = PackedMethod(shape, pack_up)
    return HyperCase(shape=shape, batch_invariant=snapshot().batch_invariant)


def _quantised_sources(connection: Any, model_config: Any) -> list[dict[str, Source]]:
    """Return a GGUF file's down, injection and up, if any is quantised. The last connection has no injection."""
    if model_config.quantization != METHOD or not (file := file_of(get_current_vllm_config().quant_config)):
        return []
    prefix = connection.input_mix_weight_up.prefix.removesuffix("input_mix_weight_up")
    found = [
        file.dense(prefix + leaf) for leaf in ("input_mix_weight_down", "block_inject_weight", "input_mix_weight_up")
    ]
    return found if any(_blocks(sources) for sources in found) else []


def _blocks(sources: dict[str, Source]) -> str | None:
    return next((source.format for source in sources.values() if source.is_quantised), None)


def _claim(
    connection: Any, plain: HyperShape, down: dict[str, Source], injection: dict[str, Source], up: dict[str, Source]
) -> HyperShape:
    """The injection's few rows are unpacked to fp32 if they are quantised, which is exact."""
    with declining():
        shape = dataclasses.replace(
            plain,
            int8=plain.int8 and not (_blocks(down) and _blocks(up)),
            down_blocks=_blocks(down),
            up_blocks=_blocks(up),
            injector="fp32" if _blocks(injection) else plain.dtype,
        )
    first, second = _down(connection), connection.input_mix_weight_up
    stored_as = TORCH_TYPES[shape.injector or shape.dtype]
    first.register_buffer("injector", first.weight.new_zeros(STREAMS, shape.width, dtype=stored_as), persistent=False)
    first.quant_method = GgufMethod(first, shape, pack_down, shape.down, down | injection)
    second.quant_method = GgufMethod(second, shape, pack_up, shape.up, up)
    return shape


def take_from_file(model: Any, model_config: Any) -> None:
    """Take the connections that a GGUF file has quantised, before it loads. vLLM has no kernel for them."""
    connections = (each for each in model.modules() if type(each).__name__ == _CLASS)
    quantised = torch.nn.ModuleList(each for each in connections if _quantised_sources(each, model_config))
    if (named := snapshot().kernels) is None or FAMILY in named:
        _CONNECTIONS.adopt(quantised, model_config)
    for connection in quantised:
        if isinstance(reason := getattr(connection, "rdna_moe", f"{KERNELS} leaves out {FAMILY}"), str):
            name = model_config.model_arch_config.quantization_config["name"]
            raise GgufError.at(name, f"its quantised hyper-connections run only on our kernels, but {reason}")


def _shape(connection: Any, dtype: torch.dtype) -> HyperShape:
    """Raise `Declined` unless our kernels can take the connection."""
    check_device()
    check_loading()
    if get_current_vllm_config().lora_config:
        raise Declined("a LoRA adapter may change its projections")
    if connection.hc_count != STREAMS:
        raise Declined(f"it has {connection.hc_count} streams, and the kernels take {STREAMS}")
    if not connection.config.hc_per_branch_norm:
        raise Declined("its streams share their norm's weights")
    projections = (_down(connection), connection.input_mix_weight_up)
    if any(type(each.quant_method) is not UnquantizedLinearMethod for each in projections):
        raise Declined("its projections are not plain 16-bit ones")
    if dtype not in HALVES or connection.config.params_dtype != dtype:
        raise Declined(f"its weights are {connection.config.params_dtype}, and the model runs in {dtype}")
    with declining():
        return HyperShape(
            hidden=connection.hidden_size,
            rank=connection.hc_lowrank,
            dtype=TYPE_NAMES[dtype],
            int8=snapshot().dense_int8,
        )


def _mix(
    stock: Callable[..., Any],
    connection: Any,
    hidden_states: Tensor,
    prev_block_output: Tensor | None = None,
    prev_injection: Tensor | None = None,
) -> Any:
    if not isinstance(getattr(connection, "rdna_moe", None), HyperCase):
        pending = () if prev_block_output is None else (prev_block_output, prev_injection)
        return stock(connection, hidden_states, *pending)
    shape, down = connection.rdna_moe.shape, _down(connection)
    weights = HyperWeights(
        norm_weight=connection.hc_norm.weight,
        down=down.weight,
        up=connection.input_mix_weight_up.weight,
        rank=shape.rank,
        injector=down.injector if shape.injector else None,
        down_blocks=shape.down_blocks,
        up_blocks=shape.up_blocks,
    )
    streams, block_input, injection = hyper_connection(
        hidden_states, weights, prev_block_output, prev_injection, epsilon=connection.config.rms_norm_eps
    )
    return streams, block_input, injection if connection.use_combine else None


def _describe(model: Any, model_config: Any) -> Iterator[Decision]:
    """Our records of a connection are those of its projections, in place of the dense family's."""
    for whole in _CONNECTIONS.describe(model, model_config):
        if not whole.ours:
            yield whole
            continue
        connection = model.get_submodule(whole.layer)
        for leaf, projection in connection.named_children():
            if isinstance(getattr(projection, "quant_method", None), PackedMethod):
                yield dataclasses.replace(
                    whole,
                    layer=f"{whole.layer}.{leaf}",
                    kind="dense",
                    weight_bytes=weight_bytes(projection),
                    details={"int8_at_load": connection.rdna_moe.shape.int8, "connection": whole.layer},
                )


def _summarise(taken: Sequence[Decision], place: str) -> str:
    connections = {each.details["connection"]: each for each in taken}
    return count_formats(list(connections.values()), place)


_CONNECTIONS = LoadedLayers(
    family=FAMILY,
    kind="hyper-connection",
    matches=lambda module: type(module).__name__ == _CLASS,
    take=_take,
    stock_kernel=lambda connection: "Triton",
)
_UNTIL = "vLLM lets a plugin register a hyper-connection, as it does other layers."
_MODEL_PATCHES = (
    Patch(
        target=f"{_AMD_CODE}:GatedResidual.__init__",
        why="We read the norm and the projections that it builds.",
        until=_UNTIL,
        parameters="self, config, use_combine, prefix",
        source="9006c92a9e311a70",
    ),
    Patch(
        target=f"{_AMD_CODE}:GatedResidual.mix",
        why="Its five launches become our two, or three at prefill.",
        until=_UNTIL,
        parameters="self, hidden_states",
        source="4008c23d9c928c7f",
        wrapper=_mix,
    ),
    Patch(
        target=f"{_AMD_CODE}:GatedResidual.combine_and_mix",
        why="Its five launches become our two, or three at prefill.",
        until=_UNTIL,
        parameters="self, hidden_states, prev_block_output, prev_injection",
        source="f6805dfe6f1284c4",
        wrapper=_mix,
    ),
    Patch(
        target="vllm.models.qwen4_exp.amd.ops.hc:_hc_combine",
        why="`combine` hands it our injection, which is in fp32 whatever the model's dtype.",
        until=_UNTIL,
        parameters="residual, block_output, injection_logits, hc_count",
        source="b4e601ca5ba74e65",
    ),
)
HOOK = Hook(
    model_patches=_MODEL_PATCHES,
    adopt=_CONNECTIONS.adopt,
    describe=_describe,
    check=_CONNECTIONS.check,
    summarise=_summarise,
)
