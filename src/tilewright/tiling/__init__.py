"""The order in which a kernel's programs take output tiles, chosen so that they share operands.

Public are the names in `__all__`, and `tilewright.tiling.device.tile_at` for use inside kernels.
"""

from tilewright.tiling.count import traffic
from tilewright.tiling.order import TileOrder, default_order
from tilewright.tiling.plan import plan_order
from tilewright.tiling.published import best_group_size_n, published_order
from tilewright.tiling.topology import MI350, Topology

__all__ = [
    "MI350",
    "TileOrder",
    "Topology",
    "best_group_size_n",
    "default_order",
    "plan_order",
    "published_order",
    "traffic",
]
