"""Stands in for the dry run, which costs an import of vLLM, with a model of round sizes."""

from types import SimpleNamespace

from vllm_rdna_moe.cards import GIB
from vllm_rdna_moe.families.moe.cache_sizes import CachedLayer
from vllm_rdna_moe.serve.dry_run import DryRun, Refusal, expert_cache_of


def model_of(weight_gib, context=131072, heads=32, most_shards=4, table_gib=0, no_cache=None):
    """Its cache takes 64 KiB a token, or 8 GiB at 131,072 tokens, and all but 1 GiB is 32 layers of 64 experts."""

    def dry_run(launch):
        def number(flag, default=None):
            value = launch.option(flag)
            return default if value in (None, "auto") else float(value)

        tensor, pipeline = (int(number(f"--{kind}-parallel-size", 1)) for kind in ("tensor", "pipeline"))
        if heads % tensor:
            raise Refusal("the heads cannot be split")
        cards, length = tensor * pipeline, int(number("--max-model-len", context))
        config = SimpleNamespace(
            parallel_config=SimpleNamespace(
                world_size_across_dp=cards, tensor_parallel_size=tensor, pipeline_parallel_size=pipeline
            ),
            cache_config=SimpleNamespace(
                gpu_memory_utilization=number("--gpu-memory-utilization"),
                kv_cache_memory_bytes=number("--kv-cache-memory-bytes"),
                kv_offloading_size=number("--kv-offloading-size"),
                enable_extensible_kv_cache=False,
            ),
            offload_config=SimpleNamespace(uva=SimpleNamespace(cpu_offload_gb=number("--cpu-offload-gb", 0))),
            scheduler_config=SimpleNamespace(max_num_batched_tokens=int(number("--max-num-batched-tokens", 2048))),
            engram_config=SimpleNamespace(disk_offload=False),
            quant_config=object(),
            speculative_config=None,
            model_config=SimpleNamespace(
                max_model_len=length, is_multimodal_model=False, hf_text_config=SimpleNamespace()
            ),
        )
        splits_a_group = tensor > most_shards and launch.option("--enable-expert-parallel") != "true"
        third = int((weight_gib - 1) * GIB / (3 * 32 * 64 * tensor))
        layers = [CachedLayer(experts=64, top_k=4, w13_bytes=2 * third, w2_bytes=third)] * (32 // pipeline)
        built = SimpleNamespace(
            under_expert_cache=lambda: built,
            taken=["experts"] * (not splits_a_group),
            left=[SimpleNamespace(reason="a shard splits a group")] * splits_a_group,
            kinds=[SimpleNamespace(name="experts", weight_bytes=int((weight_gib - 1) * GIB / tensor))],
            weight_bytes=int(weight_gib * GIB / cards),
            table_bytes=table_gib * GIB // tensor,
            is_table_ours=True,
            stages=[SimpleNamespace(cached_layers=layers, other_bytes=GIB // cards)] * pipeline,
            no_cache="a shard splits a group" if splits_a_group else no_cache,
            kv_bytes_per_token=65536 // cards,
            kv_bytes_per_request=65536 // cards * length,
        )
        return DryRun(config, built).with_expert_cache(expert_cache_of(launch))

    return dry_run
