"""The arguments of `serve`, `recipes`, `doctor` and `demo`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from ..serve import machine, recipe, server
from ..serve.console import UserError, note

RecipeArgument = Annotated[
    str,
    typer.Argument(
        metavar="RECIPE_OR_MODEL",
        help="A model's folder or Hugging Face name, FILE.gguf, ORG/REPO:Q4_K_M, a .env file, or one of: "
        f"{', '.join(recipe.bundled_names())}.",
    ),
]


def serve(
    context: typer.Context,
    name: RecipeArgument,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the environment and command, and stop.")] = False,
) -> None:
    """Fit a model or a recipe to your cards, and run `vllm serve`. Further arguments go to vLLM, and win.

    A checkpoint's own draft head (MTP) is used where it fits and pays. --no-drafts turns that off.
    """
    launch = server.fitted_launch(name, context.args, starts=not dry_run)
    print(server.as_shell(launch), flush=True)
    if not dry_run:
        server.become(launch)


def recipes(
    name: Annotated[str | None, typer.Argument(metavar="[RECIPE]", help="The bundled recipe to copy.")] = None,
    to: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="The copy.", show_default="RECIPE.env")] = None,
) -> None:
    """List the bundled recipes, or copy one to a file that you can edit."""
    if name is None:
        width = max(map(len, recipe.bundled_names()))
        for each in recipe.bundled_names():
            print(f"{each:{width}}  {recipe.description(each)}")
            print(f"{'':{width}}  {recipe.load_bundled(each).values[recipe.MODEL]}")
        note("\n`rdna-moe serve NAME` runs one, and `rdna-moe recipes NAME` copies it here.")
    else:
        copy = recipe.copy(name, to or Path())
        print(f"Wrote {copy}. Edit it, then run: rdna-moe serve {shlex.quote(str(copy))}")


def doctor(
    context: typer.Context,
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A model or a recipe, as `rdna-moe serve` takes it.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for a bug report.")] = False,
) -> None:
    """Check the cards, the packages and the kernels, and whether MODEL fits with any further arguments for vLLM."""
    from ..doctor.diagnosis import diagnose
    from ..doctor.finding import Diagnosis
    from ..measure.store import Format

    if context.args and model is None:
        raise UserError("vLLM's flags are checked against a model: name one, or a recipe")
    versions, findings = machine.versions(), []
    for finding in diagnose(model, versions, arguments=context.args):
        findings.append(finding)
        if not as_json:
            print(finding, flush=True)
    problems = sum(finding.status == "problem" for finding in findings)
    if as_json:
        diagnosis = Diagnosis(ok=not problems, packages=versions, findings=findings)
        print(Format("doctor", 1, Diagnosis, indent=2).text(diagnosis))
    else:
        print(f"\n{problems or 'No'} problem{'' if problems == 1 else 's'} found.")
    raise typer.Exit(1 if problems else 0)


def demo(
    prompt: Annotated[str, typer.Option(help="What to ask.")] = "Why is the sky blue? One sentence, please.",
    max_tokens: Annotated[int, typer.Option(min=1, max=512, help="The longest answer.")] = 64,
) -> None:
    """Serve a small model with 4-bit experts, on a Radeon if there is one and else emulated, and stream an answer."""
    from ..serve.demo import run

    run(prompt, max_tokens)
