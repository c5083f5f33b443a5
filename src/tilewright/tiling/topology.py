"""What a tile order needs to know about a chip."""

from dataclasses import dataclass

from tilewright.tiling.order import require_at_least


@dataclass(frozen=True)
class Topology:
    """Flat program indices are dealt round robin to dies, each with a cache of its own."""

    dies: int
    units_per_die: int
    """Programs that one die runs at a time: its multiprocessors, times the programs resident on each."""
    cache_bytes: int
    """What one die can count on keeping. An H100's L2 holds shared data twice, once in each half."""

    def __post_init__(self) -> None:
        require_at_least(1, dies=self.dies, units_per_die=self.units_per_die)
        require_at_least(0, cache_bytes=self.cache_bytes)


MI350 = Topology(dies=8, units_per_die=32, cache_bytes=4 << 20)
