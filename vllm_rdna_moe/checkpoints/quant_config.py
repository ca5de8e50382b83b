"""What the readers of a `quantization_config` share: how they fail, how they match names, and the keys they know.

A reader is a module with two functions of a `quantization_config` and a `Module`. `excludes` says whether the config
leaves the module unquantised, and is asked only where the files do not show it. `scheme` says how it is quantised,
or raises `Declined`. Its `KEYS` are all that the config may set.

Any other key could change what the codes mean. The keys come from each library's config classes, and from published
checkpoints. A key is here if a reader uses it, if a reader declines it and vLLM uses it, or if it does not bear on the
weights. So GPTQModel's `rotation` and `adapter`, which would bear on them and which nothing uses, are left out.
"""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import regex

from ..settings import ENABLED, KERNELS
from .files import Module


class Declined(Exception):
    """Why a layer is left to vLLM. `four_bit` is false where its weights are wider."""

    def __init__(self, reason: str, *, four_bit: bool = True) -> None:
        super().__init__(reason)
        self.four_bit = four_bit


class Unquantised(Declined):
    """The checkpoint keeps a module in 16 or 32 bits."""

    def __init__(self, reason: str = "its weights are not quantised") -> None:
        super().__init__(reason, four_bit=False)


class CheckpointError(ValueError):
    """A checkpoint cannot be read rightly: its config is not understood, or its tensors are not what that promises."""

    fault: str | None = None
    """Its place and its cause, without the advice."""

    @classmethod
    def at(cls, where: str, what: object) -> "CheckpointError":
        """Return the error as the user sees it."""
        way_out = f"To try vLLM's own loader, set {KERNELS}=none, or {ENABLED}=0 to turn off the whole plugin."
        error = cls(f"rdna_moe: {where}: {what}. {way_out}")
        error.fault = f"{where}: {what}"
        return error


Config = Mapping[str, Any]


def require_unset(settings: Config, *keys: str, four_bit: bool = True) -> None:
    """Decline the settings that vLLM's kernels know and ours do not."""
    for key in keys:
        if settings.get(key):
            raise Declined(f"its quantization_config sets {key}", four_bit=four_bit)


def int_format(bits: int) -> str:
    """Name the format of integer codes."""
    if bits >= 16:
        raise Unquantised
    if bits not in (4, 8):
        raise Declined(f"its weights are {bits}-bit int", four_bit=False)
    return f"int{bits}"


def matches(pattern: str, name: str) -> bool:
    """Match a whole name against itself, a glob, or a regular expression after `re:`."""
    if pattern.startswith("re:"):
        return regex.match(pattern[3:], name) is not None
    return fnmatchcase(name, pattern) if "*" in pattern or "?" in pattern or "[" in pattern else name == pattern


def listed(patterns: Iterable[str] | None, module: Module) -> bool:
    """Tell whether an entry matches the module, or a run of whole parts of its name: `gate` is not `gate_proj`."""
    return any(
        matches(pattern, module.name) or matches(f"*.{pattern.strip('.')}.*", f".{module.name}.")
        for pattern in patterns or ()
    )


Keys = Mapping[str, "Keys | None"]
"""Each known key, with those known inside its value. None means that the value is not looked into."""
_ANY = "*"  # Stands for the keys that the checkpoint's author chooses, such as the names of modules.
_MOST_NAMED = 3


def _keys(names: str, **nested: Keys) -> dict[str, Keys | None]:
    return {**dict.fromkeys(names.split()), **nested}


def _each(inner: Keys) -> Keys:
    return {_ANY: inner}


# Who wrote the checkpoint, and how another engine should load it.
_COMMON = _keys("quant_method provider producer name_or_path dequantize torch_dtype")

# How AutoRound searched for the codes. It writes these under every quant_method that it can export to.
_AUTO_ROUND_SEARCH = _keys(
    """autoround_version iters lr minmax_lr nsamples seqlen batch_size dataset amp gradient_accumulate_steps train_bs
    low_gpu_mem_usage enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input enable_alg_ext
    enable_torch_compile disable_opt_rtn model_free supported_types quant_block_list to_quant_block_names
    block_name_to_quantize regex_config"""
)
_AUTO_ROUND_LAYER = _keys(
    """bits group_size sym data_type scale_dtype in_blocks fixed_by_user
    act_bits act_group_size act_sym act_dynamic act_data_type"""
)
_AUTO_ROUND_CACHE = _keys("static_kv_dtype static_kv_granularity static_attention_dtype static_attention_granularity")
_AUTO_ROUND = _AUTO_ROUND_SEARCH | _AUTO_ROUND_LAYER | _AUTO_ROUND_CACHE

# How GPTQ searched for the codes, and which kernel another engine should use.
_GPTQ_SEARCH = _keys(
    """meta damp_percent damp_auto_increment static_groups true_sequential act_group_aware hyb_act mse v2 v2_alpha
    gptaq gptaq_alpha foem hessian fallback failsafe mock_quantization scale_search_chunked_activations pack_impl
    offload_to_disk offload_to_disk_path tokenizer pad_token_id model_seqlen max_input_length cache_block_outputs
    module_name_preceding_first_block model_name_or_path model_file_base_name
    backend use_exllama disable_exllama exllama_config use_cuda_fp16"""
)
_GPTQ_LAYER = {
    **_COMMON,
    **_AUTO_ROUND,
    **_GPTQ_SEARCH,
    **_keys("desc_act lm_head method format checkpoint_format version pack_dtype"),
    **_keys("modules_in_block_to_quantize modules_to_not_convert"),
}
GPTQ = _GPTQ_LAYER | _keys("", dynamic=_each(_GPTQ_LAYER))

_QUARK_EXPORT = _keys("kv_cache_group min_kv_scale pack_method weight_format")
_AWQ_LAYER = _GPTQ_LAYER | _keys("w_bit q_group_size zero_point pack_method do_fuse fuse_max_seq_len modules_to_fuse")
AWQ = _AWQ_LAYER | _keys("", dynamic=_each(_AWQ_LAYER), export=_QUARK_EXPORT)

AUTO_ROUND = {
    **_COMMON,
    **_AUTO_ROUND,
    **_GPTQ_SEARCH,
    **_keys("packing_format vllm_backend", extra_config=_each(_AUTO_ROUND_LAYER)),
    **_keys("fmt activation_scheme weight_block_size ignored_layers"),  # Of its FP8, which is left to vLLM.
}

_TENSOR = _keys(
    """num_bits type symmetric group_size strategy block_structure dynamic actorder scale_dtype zp_dtype
    observer observer_kwargs"""
)
_GROUP = _keys("targets format", weights=_TENSOR, input_activations=_TENSOR, output_activations=_TENSOR)
_TRANSFORM = _keys("type randomize requires_grad head_dim precision", apply=_keys("targets location inverse ignore"))
COMPRESSED_TENSORS = _COMMON | _keys(
    """format ignore quantization_status version global_compression_ratio scale_fmt run_compressed
    use_optimized_inference total_num_heads total_num_kv_heads""",  # vLLM adds the last two.
    config_groups=_each(_GROUP),
    kv_cache_scheme=_TENSOR,
    attention_input_activations=_GROUP,
    transform_config=_keys("", config_groups=_each(_TRANSFORM)),
    sparsity_config=_keys("format targets ignore global_sparsity sparsity_structure registry_requires_subclass"),
)

FP8 = {
    **_COMMON,
    **_AUTO_ROUND,
    **_keys(
        """activation_scheme fmt scale_fmt weight_block_size weight_per_tensor act_per_tensor lm_head ignored_layers
        modules_to_not_convert modules_to_convert is_checkpoint_fp8_serialized
        expert_dtype store_dtype routed_experts_quant_method mxfp4_block_size""",
        kv_cache_scheme=_TENSOR,
        export=_QUARK_EXPORT,
        extra_config=_each(_AUTO_ROUND_LAYER),
    ),
}

# vLLM renames the method of Kimi K3's compressed-tensors to mxfp4.
MXFP4 = COMPRESSED_TENSORS | _keys("modules_to_not_convert")

_MODELOPT_LAYER = _keys("quant_algo group_size weight_scale_encoding packing block_payload_bytes effective_bits")
_MODELOPT_TENSOR = _TENSOR | _MODELOPT_LAYER
_MODELOPT_GROUP = _GROUP | _keys("", weights=_MODELOPT_TENSOR)
_MODELOPT_MODEL = _MODELOPT_LAYER | _keys(
    """ignore exclude_modules quant_library quant_type modelopt_quant_config
    kv_cache_quant_algo kv_cache_schema_version kv_cache_deployment_supported""",
    quantized_layers=_each(_MODELOPT_LAYER),
    config_groups=_each(_MODELOPT_GROUP),
    kv_cache_scheme=_TENSOR,
    kv_cache_quantized_layers=_each(_MODELOPT_LAYER),
)
# The older hf_quant_config.json holds the same under `quantization`.
MODELOPT = _COMMON | _MODELOPT_MODEL | _keys("", quantization=_COMMON | _MODELOPT_MODEL)

# Methods that we have no reader for, and that vLLM takes on a Radeon. DeepSeek V4 and MiniMax write FP8's keys, and
# ModelOpt adds its own where it has quantised their experts again.
_FP8_WITH_MODELOPT = FP8 | MODELOPT | _keys("moe_quant_algo moe_quant_format")
LEFT_TO_VLLM: dict[str, Keys] = {
    **dict.fromkeys(("deepseek_v4_fp8", "mxfp8", "modelopt_mxfp8"), _FP8_WITH_MODELOPT),
    "modelopt_int8": MODELOPT,
    "fbgemm_fp8": _COMMON | _keys("activation_scale_ub modules_to_not_convert"),
    "torchao": _COMMON
    | _keys("quant_type quant_type_kwargs modules_to_not_convert include_input_output_embeddings")
    | _keys("untie_embedding_weights"),
}

_QUARK_TENSOR = _keys(
    """dtype qscheme ch_axis group_size block_size symmetric is_dynamic is_scale_quant mx_element_dtype scale_type
    scale_format zero_point_type round_method observer_cls scale_calculation_mode max_input_numel enable_buffer_reuse"""
)
_QUARK_LAYER = _keys(
    "target_device",
    weight=_QUARK_TENSOR,
    bias=_QUARK_TENSOR,
    input_tensors=_QUARK_TENSOR,
    output_tensors=_QUARK_TENSOR,
)
QUARK = _COMMON | _keys(
    "exclude algo_config version quant_mode log_severity_level kv_cache_group kv_cache_post_rope min_kv_scale",
    global_quant_config=_QUARK_LAYER,
    layer_quant_config=_each(_QUARK_LAYER),
    layer_type_quant_config=_each(_QUARK_LAYER),
    kv_cache_quant_config=_each(_QUARK_LAYER),
    softmax_quant_spec=_QUARK_TENSOR,
    export=_QUARK_EXPORT,
)


def require_known(config: dict[str, Any], known: Keys) -> None:
    """Raise `CheckpointError` for an unknown key, at any depth, unless it is null, false or empty.

    Those are deleted, because compressed-tensors' own parser would refuse them.
    """
    paths = []
    for path, holder, key in list(_unknown(config, known, "quantization_config")):
        if holder.get(key) is False or holder.get(key) in (None, "", [], {}):
            holder.pop(key, None)  # Two paths can lead to one dictionary.
        else:
            paths.append(path)
    if not paths:
        return
    named = ", ".join(paths[:_MOST_NAMED])
    if len(paths) > _MOST_NAMED:
        named += f" and {len(paths) - _MOST_NAMED} more"
    raise CheckpointError(
        f"rdna_moe: the checkpoint sets {named}, which the plugin does not understand, so its answers could be wrong. "
        "If you know that such a key does not change the weights, delete it from the model's config.json. "
        "`hf download MODEL --local-dir FOLDER` makes a copy to edit and serve."
    )


def _unknown(value: Any, known: Keys | None, path: str) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield the path of each unknown key in a value, the dictionary that holds it, and the key."""
    if known is None:
        return
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _unknown(item, known, f"{path}[{index}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            if key in known or _ANY in known:
                yield from _unknown(item, known.get(key, known.get(_ANY)), f"{path}.{key}")
            else:
                yield f"{path}.{key}", value, key
