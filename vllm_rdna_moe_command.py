"""Starts `rdna-moe`. It lies outside the package because importing the package fails on a bad setting."""

import os


def main() -> None:
    """Run the command. Under a bad setting, `doctor` and `--help` still work, and the rest report it in one line."""
    try:
        import vllm_rdna_moe
    except ValueError:
        hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("VLLM_RDNA")}
        import vllm_rdna_moe  # noqa: F401

        os.environ.update(hidden)

    from vllm_rdna_moe.cli.main import run

    run()


if __name__ == "__main__":
    main()
