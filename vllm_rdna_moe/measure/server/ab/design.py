"""Turns the command line into the arms and loads of a comparison, refusing what cannot work before anything starts."""

import os
import re
from collections.abc import Mapping, Sequence

from .... import settings
from ....gguf_names import is_gguf
from ....serve import flags, machine, recipe, speculation
from ....serve.console import UserError, note
from ....serve.machine import versions
from ....settings import ENABLED, EXPERT_CACHE, FP32_ACCUM, INT8_ACTIVATIONS, KERNELS
from ... import store
from .results import Arm, Load, Setup, shown_name

NAMED_ARMS = {
    "fp32": {ENABLED: "1", FP32_ACCUM: "1", INT8_ACTIVATIONS: "0"},
    "cas": {ENABLED: "1", FP32_ACCUM: "0", INT8_ACTIVATIONS: "0"},
    "w4a8": {ENABLED: "1", FP32_ACCUM: "1", INT8_ACTIVATIONS: "1"},
    "stock": {ENABLED: "", KERNELS: "none"},  # vLLM's kernels, with the repairs that they need to start on RDNA2.
    "recipe": {},
    "plain": {speculation.VARIABLE: ""},
    "drafts": {speculation.VARIABLE: speculation.speculative_config()},
}
NAMED_WORKLOADS = {"agent": "16k+512/256"}
MEMORY_SHARE = "--gpu-memory-utilization"
"""Fitting's choice of it follows what is free, so it is no part of what a run must keep to resume."""
TOKENS = r"\s*(\d{1,9}k?)\s*"
"""Matches what `token_count` reads."""


def token_count(text: str) -> int:
    """Read a count such as `512` or `16k`. k is 1,024."""
    return int(text.removesuffix("k")) * (1024 if text.endswith("k") else 1)


def arm(text: str) -> Arm:
    """Read an arm such as `cas`, `GPU_MAX_HW_QUEUES=2`, `cas GPU_MAX_HW_QUEUES=2` or `http://127.0.0.1:8080`.

    Its name may be shown. Its variables and address are the real ones.
    """
    if re.match(r"\s*https?://", text, re.IGNORECASE):
        return _running_server(text)
    words = [word if "=" in word else word.lower() for word in text.split()]
    variables: dict[str, str] = {}
    for word in words or [""]:
        name, equals, value = word.partition("=")
        if not equals and word not in NAMED_ARMS:
            # After an assignment, it may be the rest of a secret that holds a space.
            given = "an --arm is split at spaces" if "=" in text else f"--arm {text!r}"
            raise UserError(f"{given}: use {', '.join(NAMED_ARMS)} or VAR=value, or a server's http:// address")
        if equals:
            try:
                recipe.check_assignment(name, value)
            except ValueError as error:
                raise UserError(f"--arm {shown_name(word)!r}: {error}") from None
        variables |= {name: value} if equals else NAMED_ARMS[word]
    return Arm(name=shown_name(" ".join(words)), variables=variables)


def _running_server(text: str) -> Arm:
    if "@" in text.split()[0]:
        raise UserError("an arm's address takes no user or password: put its key in OPENAI_API_KEY instead")
    match = re.fullmatch(r"\s*(\w+://[^\s/?#]+[^\s?#]*?)(?:/v1)?/*(?:\s+model=(\S+))?\s*", text)
    if not match:
        raise UserError(
            f"--arm {shown_name(text.split()[0])}: a running server takes no settings, "
            "only 'ADDRESS' or 'ADDRESS model=NAME'"
        )
    return Arm(name=shown_name(text), variables={}, url=match[1], model=match[2])


def listed(texts: Sequence[str]) -> list[Arm]:
    """Read the values of a repeated option. Named arms may also be listed with commas, as for `bench`."""
    found: list[Arm] = []
    for text in texts:
        parts = text.split(",")
        found += map(arm, parts if all(part.strip().lower() in NAMED_ARMS for part in parts) else [text])
    return found


def compared(texts: Sequence[str]) -> list[Arm]:
    """Read the arms of a comparison. One alone is compared with the recipe as it stands."""
    chosen = listed(texts)
    chosen = [arm("recipe"), *chosen] if len(chosen) == 1 else chosen
    if len({each.name for each in chosen}) < len(chosen):
        raise UserError("an arm is given twice")
    return chosen


def arms(texts: Sequence[str], emulated: bool) -> list[Arm]:
    return compared(texts or ["fp32", "cas", "w4a8", *([] if emulated else ["stock"])])


def check_emulated(chosen: Sequence[Arm]) -> None:
    if any("experts" not in settings.read(each.variables).kernels_on("rdna2") for each in chosen):
        raise UserError("there is no stock arm on the emulator, where vLLM's own 4-bit experts cannot run")


def runnable(chosen: Sequence[Arm], launches: Mapping[str, recipe.Launch]) -> list[Arm]:
    """Leave out, and say so, each arm whose settings cannot serve the model of its launch."""
    kept = []
    for each in chosen:
        if not each.url and (reason := _obstacle(each, launches[each.name])):
            note(f"Skipping the arm {each.name}: {reason}.")
        else:
            kept.append(each)
    if len(kept) < min(len(chosen), 2):
        raise UserError("that leaves nothing to compare: name other arms")
    return kept


def _obstacle(chosen: Arm, launch: recipe.Launch) -> str | None:
    asked = settings.read({**os.environ, **launch.variables})
    if is_gguf(launch.model):
        own = settings.read(chosen.variables)
        if own.gguf_obstacle():
            return f"a GGUF file runs on our kernels alone. With {recipe.MODEL}=CHECKPOINT, an arm runs on vLLM's own"
        if own.int8_activations:
            return "int8 activations are for int4 checkpoints, and a GGUF file does not use them"
    if asked.expert_cache and "experts" not in asked.kernels_on("rdna2"):
        return (
            f"the experts lie in host memory ({EXPERT_CACHE}={asked.expert_cache}), and vLLM's own kernels cannot run "
            "them from the cache"
        )
    return None


def with_own_fit(chosen: Arm, launch: recipe.Launch, common: recipe.Launch) -> Arm:
    """For the record, add to an arm's settings all in which fitting its own model departed from the `common` launch."""

    def spelt(one: recipe.Launch) -> dict[str, str]:
        given = flags.parse(one.without(MEMORY_SHARE).arguments)
        return {**one.variables, **{recipe.variable_name(flag.name): flag.value for flag in given}}

    own, others = spelt(launch), spelt(common)
    changed = {name: own.get(name, "") for name in sorted(own.keys() | others) if own.get(name) != others.get(name)}
    return chosen.model_copy(update={"variables": {**chosen.variables, **changed}})


def check_experts(chosen: Arm, environment: Mapping[str, str]) -> None:
    """Refuse an arm that is named after a way of running our experts, if they are turned off."""
    named = {"fp32", "cas", "w4a8"}.intersection(chosen.name.split())
    if named and "experts" not in settings.read(environment).kernels_on("rdna2"):
        raise UserError(f"the arm {chosen.name} needs our experts, which {KERNELS} or {ENABLED} turns off")


def loads(workloads: Sequence[str], concurrencies: Sequence[int], waves: int) -> list[Load]:
    """Read workloads such as `16k/1k`, or `16k+512/256` with a shared prefix."""
    chosen = []
    for text in workloads:
        spelt = NAMED_WORKLOADS.get(text.strip().lower(), text.lower())
        match = re.fullmatch(rf"(?:{TOKENS}\+)?{TOKENS}/{TOKENS}", spelt)
        prefix, inputs, outputs = map(token_count, match.groups("0")) if match else (0, 0, 0)
        if min(inputs, outputs) < 2:
            raise UserError(
                f"--workload {text!r}: give input/output tokens, each at least 2, such as 1k/512, "
                "or 16k+512/256 for a shared prefix"
            )
        visits = waves + bool(prefix)  # One more wave puts the prefix in the cache.
        chosen += [
            Load(input_tokens=inputs, output_tokens=outputs, concurrency=n, requests=n * visits, prefix_tokens=prefix)
            for n in concurrencies
        ]
    return list(dict.fromkeys(chosen))


def check_context(planned: Sequence[Load], context: int) -> None:
    for load in planned:
        if load.context > context:
            raise UserError(
                f"the workload {load.workload} does not fit the model's context of {context} tokens: "
                "pass a smaller --workload, or a larger --max-model-len"
            )


def setup(name: str, launch: recipe.Launch, chosen: list[Arm], planned: list[Load], keep_servers: bool) -> Setup:
    """Describe a run for the record. Reports get shared, so secrets are hidden."""
    environment = {**os.environ, **launch.variables}
    starts_any = not all(each.url for each in chosen)
    emulated = settings.read(environment).emulate if starts_any else None
    cards = machine.cards_for(launch.variables) if starts_any else ()
    ours = {key: environment[key] for key in (*settings.VARIABLES, settings.BATCH_INVARIANT) if key in environment}
    configs = [
        ["--config", os.path.expanduser(path)] for each in chosen if (path := each.variables.get("SERVE_CONFIG"))
    ]
    in_files = [flags.from_config_file(flags.parse(each)) for each in (launch.arguments, *configs)]
    models = {os.path.expanduser(each.variables.get(recipe.MODEL, launch.model)) for each in chosen if not each.url}
    return Setup(
        recipe=name,
        command=["vllm", "serve", launch.model, *launch.arguments],
        config_file=[word for each in in_files for word in flags.words(each)],
        model_files=[files for model in sorted(models) if (files := store.model_files(model))],
        variables={**launch.variables, **ours},
        cards=[card.name for card in cards],
        emulated=emulated,
        versions={package: version for package, version in versions().items() if version},
        arms=chosen,
        loads=planned,
        keep_servers=keep_servers,
    ).without_secrets()
