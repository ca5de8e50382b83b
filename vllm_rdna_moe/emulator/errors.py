"""What the emulator raises."""


class EmulatorError(RuntimeError):
    """A kernel faulted, or holds something that the emulator cannot execute."""
