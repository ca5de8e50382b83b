"""The arguments of the commands that measure a card or a whole server: `report`, `ab`, `profile` and `quality`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from . import result_files

_REPORT_FILE = "rdna-moe-report.md"
_ARM_HELP = (
    "fp32, cas, w4a8, stock, recipe, plain (no drafts), drafts, VAR=value, or several of these in quotes; or a running "
    "server's http:// address. Repeat it; the first is the baseline."
)
_WORKLOAD_HELP = "Input/output tokens, PREFIX+INPUT/OUTPUT for a shared prefix, or agent; may be repeated."
_ONLY_HELP = "Run just this arm now, and leave the others for a later run; may be repeated."
_KEEP_HELP = "Start all arms' servers once, side by side. They must fit the card together."
_PORT_HELP = "The servers' loopback port. Kept servers take it and those after it."
Words = list[str] | None
_DECODE_HELP = "Requests that decode together, and the tokens of each one's prompt; may be repeated."
_PREFILL_HELP = "The tokens of a prompt to read in; may be repeated."
_QUALITY_ARMS = "fp32, cas, w4a8, VLLM_RDNA_MOE_DENSE=int8"
_QUALITY_ARM_HELP = (
    "fp32, cas, w4a8, stock, recipe, VAR=value, or several of these in quotes. SERVE_MODEL=NAME is another checkpoint "
    "or GGUF file of the same model. Repeat it; the first is the baseline."
)
_TEXT_HELP = "A text file like those that you will give the model."
_KEEP_LOGITS_HELP = "Keep each arm's logits in this folder, and use those that are there already."


def report(
    output: Annotated[
        Path | None,
        typer.Option(*result_files.OUTPUT, dir_okay=False, help="The Markdown file.", show_default=_REPORT_FILE),
    ] = None,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds without progress after which a kernel has hung.")] = 300,
) -> None:
    """Check every kernel family on this card, time them briefly, and write one file to paste into an issue."""
    from ..doctor.report import write
    from ..measure import store
    from ..serve.processes import interrupt_on_termination

    path = output or store.free_name(Path(_REPORT_FILE), store.is_our_markdown)
    store.check_replaceable(path, store.is_our_markdown)
    interrupt_on_termination()
    faults = write(partial(store.write_markdown, path), timeout)
    for fault in faults:
        print(f"problem  {fault}")
    print(f"Wrote {path}, without your user name, host name or keys. Nothing was sent anywhere.")
    raise typer.Exit(1 if faults else 0)


def ab(
    context: typer.Context,
    name: result_files.RecipeUnlessShown = None,
    arm: Annotated[
        Words, typer.Option(*result_files.ARM, help=_ARM_HELP, show_default="fp32, cas, w4a8, stock")
    ] = None,
    workload: Annotated[Words, typer.Option(help=_WORKLOAD_HELP, show_default="16k/1k, 1k/512")] = None,
    concurrency: Annotated[
        list[int] | None, typer.Option(min=1, help="Requests in flight; may be repeated.", show_default="1, 8")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Visits to each arm. An interval needs two.")] = 3,
    waves: Annotated[int, typer.Option(min=1, help="Requests in a cell, as a multiple of its concurrency.")] = 2,
    output: Annotated[
        Path | None, typer.Option(*result_files.OUTPUT, help="Folder for the results.", show_default="ab-RECIPE")
    ] = None,
    show: result_files.Show = None,
    only: Annotated[Words, typer.Option(help=_ONLY_HELP)] = None,
    keep_servers: Annotated[bool, typer.Option("--keep-servers", help=_KEEP_HELP)] = False,
    port: Annotated[
        int, typer.Option(min=0, max=65500, envvar="SERVE_PORT", help=_PORT_HELP, show_default="a free one")
    ] = 0,
    start_timeout: result_files.StartTimeout = None,
) -> None:
    """Compare kernels, settings or servers. Further arguments go to vLLM. The same command resumes a run."""
    from ..measure.server.ab import design, run

    if show:
        result_files.check_shown_alone(output)
        ab_report(show)
        return
    planned = run.plan(
        loads=design.loads(workload or ["16k/1k", "1k/512"], concurrency or [1, 8], waves),
        name=result_files.required(name),
        arguments=context.args,
        arm_texts=arm or [],
        only=only or [],
        keep_servers=keep_servers,
        port=port,
    )
    if not run.run(planned, output or Path(f"ab-{planned.setup.recipe}"), repeats, start_timeout):
        raise typer.Exit(1)


def ab_report(folder: Annotated[Path, typer.Argument(help="The folder of a run, or its results.json.")]) -> None:
    """Write the report and plot of an `ab` run again, finished or not, from its saved results."""
    from ..measure.server.ab import results, run

    folder = folder.parent if folder.name == results.FILE else folder
    run.publish(results.open_folder(folder), folder)


def profile(
    context: typer.Context,
    name: result_files.RecipeUnlessShown = None,
    decode: Annotated[list[str] | None, typer.Option(help=_DECODE_HELP, show_default="1x128, 8x128, 1x16k")] = None,
    prefill: Annotated[list[str] | None, typer.Option(help=_PREFILL_HELP, show_default="2k, 16k")] = None,
    output: result_files.Output = None,
    show: result_files.Show = None,
    start_timeout: result_files.StartTimeout = None,
) -> None:
    """Show where a decode step and a prefill spend their GPU time. Further arguments go to vLLM."""
    from ..measure.server import profile as instrument
    from ..measure.server.profile_results import FORMAT

    if show:
        instrument.present(result_files.opened(FORMAT, show, output), show)
        return
    loads = instrument.loads(decode or [], prefill or [])
    path = result_files.destination(FORMAT, output)
    instrument.run(result_files.required(name), context.args, loads, path, start_timeout)


def quality(
    context: typer.Context,
    name: result_files.RecipeUnlessShown = None,
    arm: Annotated[
        list[str] | None, typer.Option(*result_files.ARM, help=_QUALITY_ARM_HELP, show_default=_QUALITY_ARMS)
    ] = None,
    text: Annotated[Path | None, typer.Option(help=_TEXT_HELP, show_default="Python's language reference")] = None,
    tokens: Annotated[
        int | None, typer.Option(min=2, max=2**20, help="How much of the text to read.", show_default="8192")
    ] = None,
    window: Annotated[
        int | None, typer.Option("--context", min=8, max=2**17, help="Tokens read as one prompt.", show_default="512")
    ] = None,
    keep: Annotated[Path | None, typer.Option(help=_KEEP_LOGITS_HELP)] = None,
    output: result_files.Output = None,
    show: result_files.Show = None,
    start_timeout: result_files.StartTimeout = None,
) -> None:
    """Measure how far a setting or a checkpoint moves the model's predictions. Further arguments go to vLLM."""
    from ..measure.server import quality as instrument
    from ..measure.server.ab import design
    from ..measure.server.quality_results import FORMAT

    if show:
        instrument.present(result_files.opened(FORMAT, show, output))
        return
    request = instrument.Request(
        arms=design.compared(arm or []),
        text=text,
        tokens=tokens,
        window=window,
        keep=keep,
        start_timeout=start_timeout,
    )
    path = result_files.destination(FORMAT, output)
    instrument.run(result_files.required(name), context.args, request, path)
