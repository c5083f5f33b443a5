"""The `hopper` backend. docs/kda-kernel.md explains its two schedules, `on_chip` and `streamed`."""
