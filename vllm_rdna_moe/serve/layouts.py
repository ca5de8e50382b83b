"""The ways to spread a model over the cards and the host's memory: which is best, and why none may do.

A model takes the fewest cards that hold it. Only if all of them together do not, its experts go to host memory.
"""

import dataclasses
import functools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..cards import GIB
from ..families.moe import cache_sizes
from ..gguf_names import is_gguf
from ..plugin import host_memory
from ..settings import EXPERT_CACHE, CacheSize
from .dry_run import BuildRefusal, CacheRefusal, DryRun, Fit, Refusal, dry_run, expert_cache_of, gib
from .machine import USUAL_SHARE, Hardware
from .recipe import Launch, Recipe

_SHORTEST_CONTEXT = 4096
AMPLE_CONTEXT = 65536  # More cards are taken only for want of this much: over PCIe, each slows every layer's sum.
_LEAST_WORKING_BYTES = GIB // 2  # With less room than this beside weights and cache, no estimate is in doubt.
_NEAR_MISS = 1 / 3  # Offloading more of the weights than this is too slow to be worth advising.
# Long chunks take room, above all for sliding windows: on 16 GB, half of what Gemma 4 has for its cache and context.
_KEPT_BESIDE_LONG_CHUNKS = 2 / 3

_TENSOR, _PIPELINE = "SERVE_TENSOR_PARALLEL_SIZE", "SERVE_PIPELINE_PARALLEL_SIZE"
_EXPERT, _CHUNK = "SERVE_ENABLE_EXPERT_PARALLEL", "SERVE_MAX_NUM_BATCHED_TOKENS"
_SIZES = tuple(f"--{kind}-parallel-size" for kind in ("tensor", "pipeline", "data", "prefill-context"))


@dataclass(frozen=True)
class Layout:
    """One way to spread a model over the cards."""

    recipe: Recipe
    launch: Launch
    run: DryRun
    place: Hardware
    """The cards that it takes."""
    resident: "Layout | None" = None
    """The same with every expert on the cards, if the expert cache was chosen because that does not fit."""
    no_cache: str | None = None
    """Why the expert cache does not make it fit."""

    @property
    def share(self) -> float:
        """The part of each card's memory that vLLM may take."""
        return self.run.config.cache_config.gpu_memory_utilization or min(USUAL_SHARE, self.place.free_share)

    @property
    def budget_bytes(self) -> int:
        return min(int(self.share * self.place.memory_bytes), self.place.free_bytes)

    @property
    def fit(self) -> Fit:
        return self.run.fit(self.budget_bytes, self.place.free_bytes)

    @property
    def is_context_set(self) -> bool:
        return self.launch.option("--max-model-len") not in (None, "auto", "-1")

    @property
    def needed(self) -> int:
        """The shortest context that will do."""
        return self.fit.asked if self.is_context_set else min(self.fit.asked, _SHORTEST_CONTEXT)

    @property
    def fits(self) -> bool:
        return self.fit.longest >= self.needed

    def largest_expert_cache(self, tokens: int) -> CacheSize | None:
        """Return what a context of this length leaves for the expert cache, if that is enough to work."""
        run = self.run.with_expert_cache(least := _least_expert_cache(self.run))
        context_bytes = run.config.cache_config.kv_cache_memory_bytes or run.cache_bytes(tokens)
        others = max(stage.other_bytes for stage in run.model.stages)
        amount = math.floor(10 * (self.budget_bytes - run.working_bytes - others - context_bytes) / GIB) / 10
        return CacheSize(amount, "GiB") if amount >= least.amount else None


def best_layout(written: Recipe, arguments: Sequence[str], place: Hardware, context: int | None = None) -> Layout:
    """Choose the cards, and then the expert cache if they do not hold the model. The result may still not fit."""
    if place.is_card and expert_cache_of(written.launch(os.environ, arguments)):
        written = _with_long_chunks(written)
    layout = _over_cards(written, arguments, place, context)
    if layout.fits or _may_fit(layout) or layout.run.expert_caches or not place.is_card:
        return layout
    return _with_expert_cache(layout, arguments, context)


def _over_cards(written: Recipe, arguments: Sequence[str], place: Hardware, context: int | None) -> Layout:
    """Take the fewest cards that leave an ample context, or else those that leave the longest.

    A context that the user set is what counts as ample. A bundled recipe's own layout is tried first.
    """
    base = without_layout(written)
    theirs = base.launch(os.environ, arguments)
    if place.is_card and cards_taken(theirs) > place.count and not spans_machines(theirs):
        raise Refusal(_too_few_cards(theirs, place))
    own = {name: written.values[name] for name in written.values.keys() - base.values.keys()}
    is_pipeline = _PIPELINE in own
    others = [{}] if any(map(theirs.option, _SIZES)) else _splits(place.count, only_stages=is_pipeline)

    layouts: list[Layout] = []
    refusals: list[Refusal] = []
    for split in [*filter(None, [own]), *others]:
        candidate = base.with_defaults(split)
        if split and place.is_card and cards_taken(candidate.launch(os.environ, arguments)) > place.count:
            continue
        if _PIPELINE in split and not is_pipeline and any(layout.fits for layout in layouts):
            break
        try:
            layouts.append(layout := _share_experts(candidate, arguments, place))
        except Refusal as refusal:
            refusals.append(refusal)
            if not split:  # More cards would not change vLLM's mind.
                break
            continue
        if layout.fit.longest >= max(layout.needed, min(layout.fit.asked, max(AMPLE_CONTEXT, context or 0))):
            break
    if not layouts:
        raise refusals[0]
    return max(layouts, key=lambda layout: (layout.fit.longest, -layout.fit.weight_bytes))


def _with_expert_cache(resident: Layout, arguments: Sequence[str], context: int | None) -> Layout:
    """Divide what the other weights leave of each card between the context and the expert cache."""
    if EXPERT_CACHE in {**os.environ, **resident.launch.variables}:
        return dataclasses.replace(resident, no_cache=f"{EXPERT_CACHE} turns it off")
    if resident.run.model.no_cache:
        return dataclasses.replace(resident, no_cache=resident.run.model.no_cache)

    layout = _laid_out(_with_long_chunks(resident.recipe), arguments, resident.place)
    if _spare_bytes(layout) < _KEPT_BESIDE_LONG_CHUNKS * _spare_bytes(resident):
        chunk = {_CHUNK: str(resident.run.config.scheduler_config.max_num_batched_tokens)}
        layout = dataclasses.replace(resident, recipe=resident.recipe.with_defaults(chunk))
    tokens = layout.needed if layout.is_context_set else _context_beside_expert_cache(layout, context)
    if size := layout.largest_expert_cache(tokens):
        sized = layout.recipe.with_defaults({EXPERT_CACHE: str(size), "SERVE_MAX_MODEL_LEN": str(tokens)})
        if (cached := _laid_out(sized, arguments, resident.place)).fits:
            return dataclasses.replace(cached, resident=resident)
    least = layout.run.with_expert_cache(_least_expert_cache(layout.run))
    fit = dataclasses.replace(layout, run=least).fit
    reason = f"the other weights and the smallest cache take {gib(fit.weight_bytes)}"
    return dataclasses.replace(resident, no_cache=f"{reason}, which leaves room for {fit.longest:,} tokens")


def _spare_bytes(layout: Layout) -> int:
    """Return what the smallest expert cache and the shortest context leave of a card."""
    run = layout.run.with_expert_cache(_least_expert_cache(layout.run))
    return layout.budget_bytes - _card_needs(dataclasses.replace(layout, run=run))


def _context_beside_expert_cache(layout: Layout, context: int | None) -> int:
    """An ample context, if that takes at most half of the room: each cached expert spares copies at every step."""
    run = layout.run.with_expert_cache(_least_expert_cache(layout.run))
    budget, free = layout.budget_bytes, layout.place.free_bytes
    room = max(budget - run.working_bytes - run.weight_bytes, 0)
    in_half = min(run.fit(budget - room // 2, free).longest, AMPLE_CONTEXT)
    return max(layout.needed, in_half, min(run.fit(budget, free).longest, context or 0))


def _least_expert_cache(run: DryRun) -> CacheSize:
    least = max(cache_sizes.smallest(stage.cached_layers).card_bytes for stage in run.model.stages)
    return CacheSize(math.ceil(10 * least / GIB) / 10, "GiB")


def _with_long_chunks(written: Recipe) -> Recipe:
    """Each chunk of a prompt copies all the experts that are not cached. A user's own recipe keeps its chunk."""
    chunk = {_CHUNK: str(cache_sizes.PREFILL_TOKENS)}
    return written.with_values(chunk) if written.is_ours else written.with_defaults(chunk)


def _laid_out(written: Recipe, arguments: Sequence[str], place: Hardware) -> Layout:
    launch = written.launch(os.environ, arguments)
    run = dry_run(launch)
    return Layout(written, launch, run, place.first(run.cards))


def without_layout(written: Recipe) -> Recipe:
    """A bundled recipe's number of cards is for V620s, and binds nobody. A user's own does."""
    sizes = (_TENSOR, _PIPELINE) if written.is_ours else ()
    values = {name: value for name, value in written.values.items() if name not in sizes}
    return dataclasses.replace(written, values=values)


def cards_taken(launch: Launch) -> int:
    return math.prod(int(size) for flag in _SIZES if (size := launch.option(flag) or "").isdecimal())


def spans_machines(launch: Launch) -> bool:
    on_ray = "ray" in (launch.option("--distributed-executor-backend"), launch.option("--data-parallel-backend"))
    elsewhere = ("--data-parallel-size-local", "--data-parallel-rank")
    return on_ray or launch.option("--nnodes") not in (None, "1") or any(map(launch.option, elsewhere))


def _splits(cards: int, *, only_stages: bool) -> Iterator[dict[str, str]]:
    """Split every layer over more and more cards. Last, for counts that its heads do not allow, split the layers.

    A pipeline's recipe is chosen for a board on which cards talk slowly, so it gets `only_stages`.
    """
    yield {}
    if only_stages:
        yield from ({_PIPELINE: str(count)} for count in range(2, cards + 1))
        return
    yield from ({_TENSOR: str(count)} for count in range(2, cards + 1))
    for count in range(cards - 1, 0, -1):
        if cards % count == 0:
            yield {_PIPELINE: str(cards // count)} | ({_TENSOR: str(count)} if count > 1 else {})


def _share_experts(candidate: Recipe, arguments: Sequence[str], place: Hardware) -> Layout:
    """Cut each expert among the cards, which evens out their work. Where our kernels cannot, deal out whole experts."""
    layout = functools.partial(_laid_out, arguments=arguments, place=place)
    launch = candidate.launch(os.environ, arguments)
    if launch.option("--enable-expert-parallel") or cards_taken(launch.without("--pipeline-parallel-size")) == 1:
        return layout(candidate)
    dealt_out = candidate.with_defaults({_EXPERT: "true"})
    try:
        cut = layout(candidate)
    except (BuildRefusal, CacheRefusal) as refusal:
        try:
            return layout(dealt_out)
        except Refusal:
            raise refusal from None
    if cut.run.model.left and len((whole := layout(dealt_out)).run.model.left) < len(cut.run.model.left):
        return whole
    return cut


def _too_few_cards(launch: Launch, place: Hardware) -> str:
    sizes = " and ".join(f"{flag} {size}" for flag in _SIZES if (size := launch.option(flag)))
    alone = dry_run(Launch(launch.model, launch.without(*_SIZES, "--config").arguments, launch.variables))
    return (
        f"it takes {cards_taken(launch)} cards ({sizes}), and there {'is' if place.count == 1 else 'are'} "
        f"{place.count}: {place}, {size_of(place)}. Its weights take {gib(alone.weight_bytes)} in all"
    )


def card_shortage(layout: Layout) -> str | None:
    """Say why a layout cannot start on its cards, with the sizes and with what would help."""
    run, place, fit = layout.run, layout.place, layout.fit
    model, cache = layout.launch.model, run.config.cache_config
    wanted = int(layout.share * place.memory_bytes)
    if wanted > place.free_bytes and not cache.enable_extensible_kv_cache:
        return (
            f"--gpu-memory-utilization {layout.share:g} asks for {gib(wanted)} of {place} ({size_of(place)}): "
            f"lower it to {place.free_share:g}, or stop the other programs that use the card"
        )
    if not layout.fits and not _may_fit(layout):
        return (
            f"{model} does not fit {place} ({size_of(place)}): its weights take {gib(fit.weight_bytes)}"
            f"{' a card' * (run.cards > 1)}{' with the expert cache,' * bool(run.expert_caches)} and "
            f"{layout.needed:,} tokens of context "
            f"{gib(run.cache_bytes(layout.needed))}, of an estimated {gib(fit.usable_bytes)} that are usable. "
            + (f"The expert cache cannot help, since {layout.no_cache}. " if layout.no_cache else "")
            + advice(layout)
        )
    return None


def why_table_stays_in_files(run: DryRun) -> str | None:
    """Foretell what the workers will decide of an n-gram table, by their own rule."""
    if not (run.table_bytes and run.model.is_table_ours):
        return None
    if run.config.engram_config.disk_offload:
        return "disk_offload is set"
    left = host_memory.available_bytes() - run.host_bytes - run.host_working_bytes
    locked = run.model.table_bytes + _locked_expert_bytes(run)
    return host_memory.why_not_pinned(run.table_bytes, locked_bytes=locked, left_bytes=left)


def host_bytes(run: DryRun) -> int:
    """Count all that a server keeps in host memory, beside what its processes take."""
    return run.host_bytes + (0 if why_table_stays_in_files(run) else run.table_bytes)


def _locked_expert_bytes(run: DryRun) -> int:
    """The limit on locked memory holds for each process."""
    return max((cache.host_bytes for cache in run.expert_caches), default=0)


def host_shortage(model: str, run: DryRun, layout: Layout | None = None) -> str | None:
    """Say why the host cannot hold its part of a run, with what would help."""
    kept, available = host_bytes(run), host_memory.available_bytes()
    short: str | None
    if kept and kept + run.host_working_bytes > available:
        short = (
            f"{model} does not fit the host's memory: it keeps {gib(kept)} there, beside about "
            f"{gib(run.host_working_bytes)} for the server itself, and {gib(available)} are available"
        )
    elif layout and layout.place.is_radeon and run.expert_caches:
        limit = host_memory.lock_shortage(_locked_expert_bytes(run))
        short = limit and f"{model} keeps its experts in host memory: {limit}"
    else:
        short = None
    if short and layout and layout.resident:
        return f"{short}. {why_cached(layout.resident)}"
    return short


def why_cached(resident: Layout) -> str:
    """Say why the expert cache was chosen, and how the cards could hold the model after all."""
    run, fit = resident.run, resident.fit
    sizes = (
        f"Without the expert cache, its weights take {gib(fit.weight_bytes)}{' a card' * (run.cards > 1)} and "
        f"{resident.needed:,} tokens of context {gib(run.cache_bytes(resident.needed))}, of an estimated "
        f"{gib(fit.usable_bytes)} that are usable"
    )
    return ". ".join(filter(None, [sizes, _would_fit([*_settings(resident), *_freeing(resident)])]))


def _may_fit(layout: Layout) -> bool:
    """Tell whether a context that the user set misses by less than our estimate may be off. Then vLLM decides."""
    run = layout.run
    least = run.weight_bytes + run.cache_bytes(layout.needed) + _LEAST_WORKING_BYTES
    return layout.is_context_set and not run.config.cache_config.kv_cache_memory_bytes and least <= layout.budget_bytes


def advice(layout: Layout) -> str:
    """Name each change with which a layout would fit."""
    smaller = "Choose a smaller model" if layout.run.config.quant_config else "Choose a 4-bit checkpoint of it"
    if is_gguf(layout.launch.model):
        smaller = "Choose a file of fewer bits, or a smaller model"
    return _would_fit([*(_settings(layout) or _offloading(layout)), *_freeing(layout)]) or smaller


def _would_fit(changes: Sequence[str]) -> str:
    return f"It would fit with {', or with '.join(changes)}" if changes else ""


def _card_needs(layout: Layout) -> int:
    return layout.run.weight_bytes + layout.run.cache_bytes(layout.needed) + layout.run.working_bytes


def _share_needed(layout: Layout) -> float:
    """No share is enough where the KV cache has a fixed size, since vLLM then pays no heed to it."""
    is_fixed = layout.run.config.cache_config.kv_cache_memory_bytes
    return math.inf if is_fixed else math.ceil(100 * _card_needs(layout) / layout.place.memory_bytes) / 100


def _settings(layout: Layout) -> list[str]:
    changes = [f"--max-model-len {layout.fit.longest}"] if layout.fit.longest >= _SHORTEST_CONTEXT else []
    if layout.run.expert_caches and (size := layout.largest_expert_cache(layout.needed)):
        changes.append(f"{EXPERT_CACHE}={size}")
    if (share := _share_needed(layout)) <= layout.place.free_share:
        changes.append(f"--gpu-memory-utilization {share:g}")
    return changes


def _freeing(layout: Layout) -> list[str]:
    place, share = layout.place, _share_needed(layout)
    if not place.free_share < share <= place.idle().free_share:
        return []
    is_more = share > (layout.run.config.cache_config.gpu_memory_utilization or USUAL_SHARE)
    held = f"the {gib(place.memory_bytes - place.free_bytes)} that other programs hold"
    return [f"{held} and --gpu-memory-utilization {share:g}" if is_more else held]


def _offloading(layout: Layout) -> list[str]:
    """vLLM's own offloading is the last resort, for a model that the expert cache cannot serve."""
    run = layout.run
    offload = math.ceil((run.offloaded_bytes + _card_needs(layout) - layout.budget_bytes) / GIB) * GIB
    host = host_bytes(run) + (offload - run.offloaded_bytes) * run.cards + run.host_working_bytes
    is_possible = not (run.expert_caches or run.config.cache_config.kv_cache_memory_bytes)
    if is_possible and offload <= _NEAR_MISS * run.movable_bytes and host <= host_memory.available_bytes():
        return [f"--cpu-offload-gb {offload // GIB}, though several times slower"]
    return []


def describe_expert_cache(run: DryRun) -> str:
    size = max(cache.card_bytes for cache in run.expert_caches)
    return (
        f"its experts ({gib(run.host_expert_bytes)}) lie in host memory, and a cache of {gib(size)} on "
        f"{'each' if run.cards > 1 else 'the'} card holds {run.cached_share:.0%} of them"
    )


def size_of(place: Hardware) -> str:
    size = gib(place.memory_bytes) + (" each" if place.count > 1 else "")
    return f"{size}, of which {gib(place.free_bytes)} are free" if place.free_share < USUAL_SHARE else size
