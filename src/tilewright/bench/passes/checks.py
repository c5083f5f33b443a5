"""What must hold before a pass is timed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.bench.comparisons import WrongResult

TOLERANCE = 3e-3


def check_products(results: Sequence[Tensor], a: Tensor, b: Tensor) -> None:
    """The first result is the stock kernel's."""
    want = a.double() @ b.double()
    if not (error := float((results[0] - want).norm() / want.norm())) <= TOLERANCE:
        raise WrongResult(f"the stock kernel errs by {error:.1e}")
    if not all(torch.equal(result, results[0]) for result in results):
        raise WrongResult("a pass changed the result")
