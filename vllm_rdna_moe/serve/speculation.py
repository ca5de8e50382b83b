"""Turns on a checkpoint's own draft head (MTP) where the files hold one, it fits, and the estimate says that it pays.

A step then verifies a few drafted tokens beside its own, and reads the dense layers once for all of them.
"""

import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import settings
from ..core import estimate
from ..gguf_names import is_gguf
from . import flags, gguf_files, layouts, machine
from .console import UserError
from .dry_run import Refusal, gib
from .layouts import Layout
from .recipe import Recipe

VARIABLE = "SERVE_SPECULATIVE_CONFIG"
DRAFTS = 2
ACCEPTANCE = 0.72
"""Of each draft after those before it. It gives 2.24 tokens a step, and owners of V620s publish 2.1 to 2.4."""
_LEAST_GAIN = 1.1  # For one request. Less is within the estimate's error, and does not repay the memory.
_FLAGS = ("--speculative-config", "--spec-method", "--spec-model", "--spec-tokens")

# Counted by `tools.rehearse --count` for Qwen3.6, and the collectives for Flash-Next.
_LAUNCHES_A_LAYER, _LAUNCHES_A_DRAFT = 10, 45
_COLLECTIVES_A_LAYER, _COLLECTIVES_A_DRAFT = 2, 6
_MISSES_A_DRAFT = 0.125  # Two drafts make a kept token miss 1.0 to 1.5 times as often, by tools/cache_policy.py.

_LAYER = re.compile(r"(?P<tower>(?:.*\.)?)layers\.(?P<number>\d+)\.(?P<rest>.+)")
_OF_THE_CACHE = re.compile(r"[qkv]_(?:scale|zero_point)")
_OTHER_TOWER = re.compile("vision|visual|audio")
_Modules = dict[str, Sequence[int] | None]
"""A layer's modules by their names within it, with the shape of each weight that is stored whole."""


def speculative_config(schedule: Sequence[Sequence[int]] = ()) -> str:
    """Spell vLLM's setting. A schedule's rows are the fewest and the most requests in a step, and their drafts."""
    fields: dict[str, Any] = {"method": "mtp", "num_speculative_tokens": DRAFTS}
    if schedule:
        fields["num_speculative_tokens"] = max(drafts for _, _, drafts in schedule)
    if len(schedule) > 1:
        fields["num_speculative_tokens_per_batch_size"] = schedule
    return json.dumps(fields)


def tokens_a_step(drafts: int, acceptance: float = ACCEPTANCE) -> float:
    return sum(acceptance**position for position in range(drafts + 1))


def choose(plain: Layout, arguments: Sequence[str], context: int | None) -> tuple[Layout, list[str]]:
    """Return the layout to serve, with or without drafts, and what to tell the user of that."""
    from ..checkpoints.files import names_draft_head

    has_head = names_draft_head(plain.run.config.model_config.hf_text_config)
    if not (has_head or is_gguf(plain.launch.model)) or not _is_ours_to_choose(plain, arguments):
        return plain, []
    try:
        file = None if has_head else gguf_files.draft_head_beside(plain.launch)
        if not (has_head or file):
            return plain, []
        drafting, schedule, gain = _with_drafts(plain, arguments, context)
    except UserError as refusal:
        return plain, [f"its draft head (MTP) stays off: {refusal}"]
    fewer = "".join(f", and {drafts or 'none'} from {fewest} requests on" for fewest, _, drafts in schedule[1:])
    added = gib(drafting.run.model.weight_bytes - plain.run.model.weight_bytes) + (f", from {file}" if file else "")
    return drafting, [
        f"its draft head (MTP, {added}) proposes {schedule[0][2]} of a step's tokens{fewer}. That is an estimated "
        f"{gain:.1f} times as fast for one request, if {ACCEPTANCE:.0%} are accepted; {flags.NO_DRAFTS} turns it off"
    ]


def _is_ours_to_choose(plain: Layout, arguments: Sequence[str]) -> bool:
    """A user's own recipe means what it says, and so does any word on speculation, an empty one included."""
    is_spoken = (
        VARIABLE in {**os.environ, **plain.recipe.values}
        or any(flag.name in _FLAGS for flag in flags.parse(arguments))
        or plain.run.config.speculative_config is not None
    )
    return plain.recipe.is_ours and plain.place.is_card and plain.fits and not is_spoken


def _with_drafts(plain: Layout, arguments: Sequence[str], context: int | None) -> tuple[Layout, list[list[int]], float]:
    """Return the layout, its schedule and its gain for one request, or raise `Refusal`."""
    model = plain.run.config.model_config
    if settings.read({**os.environ, **plain.launch.variables}).batch_invariant:
        raise Refusal(f"{settings.BATCH_INVARIANT} is set, and seeded samples would depend on what was drafted")
    if plain.run.offloaded_bytes:
        raise Refusal("with --cpu-offload-gb, each draft's experts would cross the bus")
    if not is_gguf(plain.launch.model):  # Its config is made from its tensors, and names a head only if that is whole.
        check_files(tensors_of(model), model.hf_text_config.num_hidden_layers)

    def laid_out(config: str) -> Layout:
        written = _speculating((plain.resident or plain).recipe, config)
        return layouts.best_layout(written, arguments, plain.place, context)

    drafting = laid_out(speculative_config())
    _check_memory(plain, drafting, context)
    most_requests = plain.run.config.scheduler_config.max_num_seqs
    if _requests_in_graphs(drafting, 1 + DRAFTS) < min(_requests_in_graphs(plain, 1), most_requests):
        raise Refusal(f"the graphs whose sizes you set do not cover steps of {1 + DRAFTS} tokens a request")
    schedule, gain = best_schedule(Step.of(plain), Step.of(drafting, beside=plain), most_requests)
    if gain < _LEAST_GAIN:
        raise Refusal(f"it would be an estimated {gain:.2f} times as fast, which is too little")
    if speculative_config(schedule) != speculative_config():
        drafting = laid_out(speculative_config(schedule))
    return drafting, schedule, gain


def _speculating(written: Recipe, config: str) -> Recipe:
    """Add the setting, and the sizes of graphs that follow from it."""
    graphs = written.launch({}, forced={VARIABLE: config}).option("--compilation-config")
    return written.with_values({VARIABLE: config} | ({"SERVE_COMPILATION_CONFIG": graphs} if graphs else {}))


def _requests_in_graphs(layout: Layout, tokens_each: int) -> int:
    return int(layout.run.config.compilation_config.max_cudagraph_capture_size) // tokens_each


def _check_memory(plain: Layout, drafting: Layout, context: int | None) -> None:
    ample = min(plain.fit.asked, max(layouts.AMPLE_CONTEXT, context or 0))
    wanted = plain.fit.asked if plain.is_context_set else ample
    if drafting.run.expert_caches and not plain.run.expert_caches:
        raise Refusal("with it, the experts would not fit on the card")
    if drafting.run.cards > plain.run.cards:
        raise Refusal("it would take another card")
    if drafting.fit.longest < wanted:
        raise Refusal(
            f"it would leave {drafting.fit.longest:,} tokens of context, not {wanted:,}. It runs with any "
            "--max-model-len that it fits beside"
        )
    if short := layouts.host_shortage(drafting.launch.model, drafting.run, drafting):
        raise Refusal(short)


# The files. Quantisers often drop the head, or a part of it, and leave the config as it was.


def tensors_of(model_config: Any) -> Mapping[str, Mapping[str, Any]]:
    """Return the headers of the tensors that vLLM would load. From the hub, it fetches nothing else."""
    from vllm.transformers_utils.config import get_safetensors_params_metadata

    headers = get_safetensors_params_metadata(model_config.model, revision=model_config.revision)
    return {name: header for name, header in headers.items() if "dtype" in header}


def check_files(tensors: Mapping[str, Mapping[str, Any]], layers: int) -> None:
    """Raise `Refusal` unless there is a head: all that one of the model's `layers` has, an input, and its norms."""
    from ..checkpoints.files import split_name

    of_model: dict[str, _Modules] = defaultdict(dict)
    of_head: _Modules = {}
    for name, header in tensors.items():
        module, part = split_name(name)
        layer = _LAYER.fullmatch(module)
        if _OF_THE_CACHE.fullmatch(part) or (layer and _OTHER_TOWER.search(layer["tower"])):
            continue
        if "mtp" in name.replace("_", ".").split(".") or (layer and int(layer["number"]) >= layers):
            modules = of_head
        elif layer:
            modules = of_model[layer["tower"] + layer["number"]]
        else:
            continue
        is_whole = part == "weight" and header["dtype"] in ("F16", "BF16", "F32")
        within = layer["rest"] if layer else module
        modules[within] = header["shape"] if is_whole else modules.get(within)

    def is_in_head(modules: _Modules) -> bool:
        # A model whose experts were pruned may still have the head that it had before.
        pairs = ((shape, of_head.get(name)) for name, shape in modules.items())
        is_alike = all(not one or not other or one == other for one, other in pairs)
        own = [name for name in of_head.keys() - modules.keys() if not re.search("embed_tokens|head$", name)]
        norms = sum(len(of_head[name] or ()) == 1 for name in own)
        return modules.keys() <= of_head.keys() and is_alike and 2 <= norms < len(own)

    if not tensors:
        raise Refusal("the headers of the checkpoint's files cannot be read")
    if not of_head:
        raise Refusal("the checkpoint's files do not hold it")
    if not any(map(is_in_head, of_model.values())):
        raise Refusal("the checkpoint's files hold only a part of it, or one of other sizes than the model's layers")


# The estimate.


@dataclass(frozen=True, kw_only=True)
class Step:
    """What a decode step reads on one card of each stage. Tokens choose their experts at random.

    The keys and values are left out. A step reads them once with or without drafts, so a long context only adds gain.
    """

    layers: int
    dense_bytes: int
    expert_bytes: int
    chosen_share: float
    """Of the experts, by one token."""
    is_split: bool
    """Whether cards share each layer."""
    miss_share: float = 0
    """Of the experts that a step without drafts takes, those that the expert cache lacks."""
    link_bytes_a_second: float = machine.FULL_LINK.bytes_a_second
    draft_dense_bytes: int = 0
    draft_expert_bytes: int = 0
    draft_head_bytes: int = 0
    state_bytes: int = 0
    """The recurrent state that each draft of a request writes."""

    @staticmethod
    def of(layout: Layout, beside: Layout | None = None) -> "Step":
        """`beside` is the same without drafts, if this one has them."""
        run, plain = layout.run, (beside or layout).run
        model, config = run.model, run.config
        target, draft = plain.model.decisions, model.decisions[len(plain.model.decisions) :]

        def held(layers: Sequence[Any], *kinds: str) -> int:
            return sum(each.weight_bytes for each in layers if each.kind in kinds)

        architecture = config.model_config.model_arch_config
        return Step(
            layers=config.model_config.hf_text_config.num_hidden_layers,
            dense_bytes=held(target, "dense", "router", "lm_head"),
            expert_bytes=held(target, "experts"),
            chosen_share=architecture.num_experts_per_token / max(architecture.num_experts, 1),
            is_split=config.parallel_config.tensor_parallel_size > 1,
            miss_share=1 - run.hit_rate,
            link_bytes_a_second=(machine.slowest_link(layout.place.cards) or machine.FULL_LINK).bytes_a_second,
            draft_dense_bytes=held(draft, "dense", "router"),
            draft_expert_bytes=held(draft, "experts"),
            draft_head_bytes=model.draft_head_bytes,
            state_bytes=max(run.cache_bytes(0) - plain.cache_bytes(0), 0) // DRAFTS,
        )

    def tokens_a_second(self, requests: int, drafts: int) -> float:
        """Of each request."""

        def touched(tokens: int) -> float:
            return 1 - (1 - self.chosen_share) ** tokens

        verified, kept = requests * (1 + drafts), tokens_a_step(drafts)
        read = self.dense_bytes + self.expert_bytes * touched(verified) + self.state_bytes * requests * drafts
        # vLLM takes every token through the draft layer, even in a step that drafts nothing.
        passes = [verified, *[requests] * (drafts - 1)] if self.draft_head_bytes else []
        read += sum(self.draft_dense_bytes + self.draft_expert_bytes * touched(tokens) for tokens in passes)
        read += self.draft_head_bytes * drafts
        missed = self.expert_bytes * touched(requests) * self.miss_share * kept * (1 + _MISSES_A_DRAFT * drafts)
        microseconds = estimate.microseconds(
            launches=self.layers * _LAUNCHES_A_LAYER + len(passes) * _LAUNCHES_A_DRAFT,
            bytes_moved=int(read),
            collectives=self.is_split * (self.layers * _COLLECTIVES_A_LAYER + len(passes) * _COLLECTIVES_A_DRAFT),
        )
        return kept / (microseconds / 1e6 + missed / self.link_bytes_a_second)


def best_schedule(plain: Step, drafting: Step, most_requests: int) -> tuple[list[list[int]], float]:
    """Return the fastest number of drafts for each number of requests, and the gain for one request."""

    def best(requests: int) -> int:
        return max(range(DRAFTS + 1), key=lambda drafts: drafting.tokens_a_second(requests, drafts))

    ranges = [(drafts, list(sizes)) for drafts, sizes in itertools.groupby(range(1, most_requests + 1), key=best)]
    gain = drafting.tokens_a_second(1, best(1)) / plain.tokens_a_second(1, 0)
    return [[sizes[0], sizes[-1], drafts] for drafts, sizes in ranges], gain
