"""What a user means by the name that they give `serve`, `doctor` or `ab`: a recipe or a model."""

import difflib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from .. import gguf_names
from ..gguf_names import is_gguf, on_the_hub
from . import demo_model, recipe
from .console import UserError
from .recipe import Recipe

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
# As a browser shows a repository or one of its files, and as Ollama names a model there.
_HUB_ADDRESS = re.compile(
    rf"(?:https://)?(?:hf|huggingface)\.co/({_HUB_NAME.pattern}(?::[\w.-]+)?)(?:/(?:blob|resolve)/main(/[^?]+\.gguf))?"
    r"/?(?:\?download=true)?"
)


def identify(name: str) -> Recipe | str:
    """Return the recipe, or else the model's folder, GGUF file, config file or name on Hugging Face."""
    if (address := _HUB_ADDRESS.fullmatch(name)) and not os.path.exists(name):
        name = "".join(address.groups(""))
    path = Path(os.path.expanduser(name))
    if not path.is_file() and recipe.is_bundled(name):
        return recipe.load_bundled(name)
    is_file = path.exists() and not path.is_dir()  # A pipe too.
    if is_file and path.suffix.lower() not in (".json", ".safetensors") and not is_gguf(path):
        return recipe.load(str(path))
    if path.is_file() and (path.name == "config.json" or path.suffix == ".safetensors"):
        path = path.parent
    model = str(path) if path.exists() else os.path.expanduser(name)
    check_model(model)
    is_remote = on_the_hub(name) or (_HUB_NAME.fullmatch(name) and not name.endswith(".env"))
    if not path.exists() and name != demo_model.NAME and not is_remote:
        meant = f"{name}.gguf" if os.path.isfile(f"{name}.gguf") else _recipe_like(name)
        raise UserError(
            f"{name} is neither a file nor one of the recipes {', '.join(recipe.bundled_names())}, "
            f"nor a model's folder or ORG/NAME on Hugging Face{f'; did you mean {meant}?' if meant else ''}"
        )
    return model


def check_model(model: str) -> None:
    """Refuse what vLLM would take a minute to refuse, and less clearly."""
    path = Path(model)
    if path.is_dir():
        if not is_gguf(model) and not any((path / config).exists() for config in ("config.json", "params.json")):
            inside = [str(each.relative_to(path)) for depth in range(3) for each in path.glob("*/" * depth + "*.gguf")]
            models = [path / name for name in gguf_names.models_among(inside)]  # LM Studio's lie two folders down.
            raise UserError(f"{model} holds no config.json{_meant(models)}")
    elif not path.exists() and (model.startswith(("/", ".", "~", "$")) or (is_gguf(model) and not on_the_hub(model))):
        beside = [each.name for each in path.parent.glob("*.gguf")]
        close = [path.with_name(name) for name in difflib.get_close_matches(path.name, beside, n=1)]
        hint = ": a recipe expands ~ and no variable" if model.startswith("$") else _meant(close)
        raise UserError(f"there is no file or folder {model}{hint}")


def _meant(paths: Sequence[Path]) -> str:
    return f"; did you mean {paths[0]}?" if paths else ""


def short_name(model: str) -> str:
    """Name a model as its publisher does, also when it is a folder in Hugging Face's cache."""
    path = Path(model).absolute()
    name = path.parents[1].name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name
    if is_gguf(model):
        inside = gguf_names.models_among(os.listdir(path)) if path.is_dir() else []
        name = inside[0] if len(inside) == 1 else name
        name = gguf_names.stem(name) if gguf_names.has_suffix(name) else re.sub(r"(?i)[-_.]gguf(?=:|$)", "", name)
        name = re.sub(r"(?<=[0-9a-f]{12})[0-9a-f]{52}$", "", name)  # Ollama names a file by its hash.
    return re.sub(r"[^\w.-]+", "-", name).strip("-.").lower() or "model"


def _recipe_like(name: str) -> str | None:
    names, word = recipe.bundled_names(), name.lower().removesuffix(".env")
    contained = [each for each in names if each in word]
    return max(contained, key=len) if contained else next(iter(difflib.get_close_matches(word, names, n=1)), None)
