"""The published rule for an MI350: 8 dies of 32 compute units, and operand tiles of one size."""

from tilewright.tiling.order import TileOrder, default_order, require_at_least
from tilewright.tiling.topology import MI350

DIES, UNITS = MI350.dies, MI350.units_per_die


def best_group_size_n(m_tiles: int, n_tiles: int) -> tuple[int, bool]:
    """The rule's group size in columns, and whether to reorder at all."""
    require_at_least(0, m_tiles=m_tiles, n_tiles=n_tiles)
    if m_tiles * n_tiles < DIES:
        return 32, False
    scores = {group: _score(group // DIES) for group in (16, 32, 64) if group <= n_tiles}
    if not scores:
        return 8, False
    lowest = min(scores.values())
    if lowest >= _score(min(max(DIES * UNITS // m_tiles, 1), UNITS)):
        return 32, False
    best = [group for group, score in scores.items() if score == lowest]
    best = [group for group in best if n_tiles % group == 0] or best
    return min(best) if n_tiles >= m_tiles else max(best), True


def published_order(m_tiles: int, n_tiles: int) -> TileOrder:
    """The order that `best_group_size_n` chooses."""
    group, reorder = best_group_size_n(m_tiles, n_tiles)
    return TileOrder(group) if reorder else default_order(m_tiles, n_tiles)


def _score(columns: int) -> int:
    """The operand tiles that one die reads at a time, if its output tiles lie in so many columns."""
    return columns + UNITS // columns
