"""vLLM's engine on the emulator, each model in a fork of one process that has already imported vLLM."""

import functools
import gc
import multiprocessing
import tempfile
import zlib
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from tests import forking
from vllm_rdna_moe import settings

PROMPT_LENGTHS, NEW_TOKENS = (24, 3), 3  # Together they take the prefill path; then both decode.


def skip_self_checks(replace=setattr):
    from vllm_rdna_moe.core import self_check

    replace(self_check, "check", lambda case, device: None)


Refused = forking.Failed
"""The engine did not start, or failed."""


@dataclass
class Answers:
    tokens: list[list[int]]
    """Each prompt with what followed it."""
    logprobs: list
    """For each prompt, [step][token]."""
    log: str = ""


class Engines:
    def __init__(self, fork_server=forking.ON_EMULATOR):
        self._call = functools.partial(fork_server.call, variables={"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})

    def answers(self, model, prompts=None, checked=True, kernels=None, before=None, **options):
        """Load a model as a server does, and return every log-probability of a few steps.

        Unless `checked`, it leaves out the checks at start-up, which compile every variant of every kernel.
        `kernels` names the families to run, if not the usual ones. `before` is called before the plugin registers.
        """
        answers, log = self._call(_answers, str(model), prompts, checked, kernels, before, options)
        return Answers(*answers, log)

    def loads(self, folders, kernels=("experts", "linear"), draft=False, **options):
        """Load checkpoints that share the first one's config, and run nothing.

        Return for each a `Refused`, or a digest of each of the model's tensors. `draft` loads its MTP head.
        """
        folders = [str(folder) for folder in folders]
        return self._call(_loads, folders, kernels, draft, options)[0]

    def loads_on_two_ranks(self, folders, **options):
        """Return what `loads` does for each of two ranks that load together."""
        return self._call(_loads_on_two_ranks, [str(folder) for folder in folders], options)[0]

    def dry_model(self, model, **options):
        return self._call(_dry_model, str(model), options)[0]


def _answers(model, prompts, checked, kernels, before, options):
    import torch
    from vllm import LLM, SamplingParams

    if before:
        before()
    if kernels:
        vars(settings.snapshot())["kernels"] = frozenset(kernels)
    if not checked:
        skip_self_checks()
    small = {"max_model_len": 64, "max_num_seqs": 2, "kv_cache_memory_bytes": 2**23}
    llm = LLM(model, max_logprobs=-1, skip_tokenizer_init=True, **small | options)
    generator = torch.Generator().manual_seed(0)
    prompts = prompts or [torch.randint(256, (length,), generator=generator).tolist() for length in PROMPT_LENGTHS]
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=-1, ignore_eos=True, detokenize=False)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    tokens = [[*result.prompt_token_ids, *result.outputs[0].token_ids] for result in results]
    steps = [result.outputs[0].logprobs for result in results]
    return tokens, [[[step[token].logprob for token in sorted(step)] for step in each] for each in steps]


def _loads_on_two_ranks(folders, options):
    with tempfile.TemporaryDirectory() as store, ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        ranks = [pool.submit(_loads, folders, ["experts"], False, options, rank, store) for rank in range(2)]
        return [rank.result() for rank in ranks]


def configure(name, draft=False, **options):
    from vllm.config import SpeculativeConfig
    from vllm.engine.arg_utils import EngineArgs

    skip_self_checks()
    config = EngineArgs(str(name), skip_tokenizer_init=True, max_model_len=64, **options).create_engine_config()
    if draft:  # Only now, since vLLM refuses to serve one on a CPU.
        config.speculative_config = SpeculativeConfig(
            method="mtp",
            num_speculative_tokens=1,
            target_model_config=config.model_config,
            target_parallel_config=config.parallel_config,
        )
    return config


def _loads(folders, kernels, draft, options, rank=0, shared_store=None):
    import torch
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    from vllm_rdna_moe.checkpoints import CheckpointError

    vars(settings.snapshot())["kernels"] = frozenset(kernels)
    config = configure(folders[0], draft, **options)
    loading = config.speculative_config.draft_model_config if draft else config.model_config

    def load(folder):
        config.model_config.model = loading.model = folder
        config.compilation_config.static_forward_context.clear()
        vars(config.quant_config).pop("rdna_moe_checkpoint", None)
        vars(config.quant_config).pop("rdna_moe_origin", None)
        try:
            model = get_model(vllm_config=config, model_config=loading)
        except CheckpointError as error:
            return Refused(str(error))
        tensors = model.state_dict().items()
        return {name: zlib.crc32(each.contiguous().view(-1).view(torch.uint8).numpy()) for name, each in tensors}

    parallel = config.parallel_config
    with tempfile.TemporaryDirectory() as store, set_current_vllm_config(config):
        distributed.init_distributed_environment(
            parallel.world_size, rank, f"file://{shared_store or store}/store", rank, backend="gloo"
        )
        distributed.ensure_model_parallel_initialized(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
        load(folders[0])
        gc.freeze()  # Each load collects garbage three times.
        return [load(folder) for folder in folders]


def _dry_model(model, options):
    from vllm.engine.arg_utils import EngineArgs

    from vllm_rdna_moe.serve.dry_model import build

    return build(EngineArgs(model, skip_tokenizer_init=True, **options).create_engine_config())
