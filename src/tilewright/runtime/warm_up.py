"""Reports kernels that compile after a server's warm-up, since each stalls a request."""

import contextlib
from collections.abc import Iterator, Sequence

from tilewright.runtime.log import logger

_is_over = False


@contextlib.contextmanager
def warming_up() -> Iterator[None]:
    """Compiles are expected in this context. Once one has ended, any outside it is late."""
    global _is_over
    _is_over = False
    try:
        yield
    finally:
        _is_over = True


def report_compiles(kernels: Sequence[str], seconds: float) -> None:
    if kernels and _is_over:
        logger.warning(
            "%s compiled after warm-up, which stalled a request for %.1f s", ", ".join(kernels), seconds
        )
