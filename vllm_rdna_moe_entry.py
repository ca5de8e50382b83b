"""Entry points, kept outside the package because importing the package can fail on a bad setting.

vLLM logs and skips a plugin that fails to import, which would leave the user on stock kernels unawares.
"""


def platform() -> str | None:
    """Name the platform class that vLLM should use, if it needs one of ours."""
    return None


def register() -> None:
    """Put our experts into vLLM."""


def command() -> None:
    """Run `rdna-moe`."""
    from vllm_rdna_moe.cli.main import app

    app()
