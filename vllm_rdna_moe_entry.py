"""vLLM's entry points, kept outside the package because importing the package can fail on a bad setting.

vLLM logs and skips a plugin that fails to import, which would leave the user on stock kernels unawares.
It does not catch what a general plugin raises when called, so `register` is where a bad setting stops start-up.
"""


def platform() -> str | None:
    """Name the platform class that vLLM should use, if it needs one of ours."""
    from vllm_rdna_moe.settings import SNAPSHOT

    if SNAPSHOT.emulate:
        return "vllm_rdna_moe.plugin.emulated.platform.EmulatedPlatform"

    from vllm_rdna_moe.plugin import radeon

    return radeon.platform_name()


def register() -> None:
    """Put our experts into vLLM. It calls this in each of its processes."""
    from vllm_rdna_moe.plugin import startup

    startup.register()
