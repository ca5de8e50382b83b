"""The instruments: `bench` times a layer on a GPU, and `cost` counts it on the emulator."""
