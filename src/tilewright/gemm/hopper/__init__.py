"""The `hopper` backend: TMA, and wgmma with weights that are upcast in registers."""
