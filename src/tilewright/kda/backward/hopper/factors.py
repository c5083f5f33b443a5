"""The numbers that preparation keeps for each token, and the way in which it folds beta into the solve.

Beta's gradient is `(u . dv) / (beta^2 k_factor)`. Both u and dv are proportional to beta, so each must keep
its relative precision as beta vanishes. The forward pass puts beta on the rows of the triangular system,
which float16 then flushes to zero. Here the rows and the columns each get its square root.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.backward.activation_gradients import beta_derivative
from tilewright.kda.backward.hopper import plan
from tilewright.kda.common.gates import Betas
from tilewright.kda.intra_chunk.slices import CHUNK

BLOCK = gl.constexpr(plan.BLOCK)
FACTORS = gl.constexpr(plan.FACTOR_BYTES // 4)
Q_FACTOR, K_FACTOR, LOG_DECAY, BETA_FACTOR, Q_READ, K_READ, GATE_SLOPE, RATE_SLOPE = (
    gl.constexpr(n * plan.BLOCK) for n in range(8)
)
"""Where each of a block's vectors starts.

`Q_FACTOR` and `K_FACTOR` multiply the readers' gradients, so k's is negative. `BETA_FACTOR` turns `u . dv`
into the raw beta's gradient. Only a gate for each head has the others. `LOG_DECAY` is log2 of the decay since
the block's start, and `Q_READ` and `K_READ` are the first two times that decay. The slopes are the
derivatives of a token's log decay by its raw gate and by `A_log`.
"""
SMALLEST_BETA = gl.constexpr(2.0**-24)
"""This stands in for any smaller beta. It changes no state by more than float32's rounding."""


@gluon.jit
def factors_of_chunk(factors: gl.tensor, chunk_index: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Points at the chunk's tokens in its block's first vector."""
    return factors + (chunk_index // 2 * FACTORS + chunk_index % 2 * CHUNK) + gl.arange(0, CHUNK, LAYOUT)


@gluon.jit
def store_token_factors(
    target: gl.tensor, betas: Betas, raw: gl.tensor, beta: gl.tensor, q_factor: gl.tensor, k_factor: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """Returns beta's two square roots. The first has its sign."""
    beta = gl.where(gl.abs(beta) < SMALLEST_BETA, SMALLEST_BETA, beta)
    gl.store(target + Q_FACTOR, q_factor)
    gl.store(target + K_FACTOR, k_factor * -1.0)
    gl.store(target + BETA_FACTOR, beta_derivative(betas, raw) / (beta * beta * k_factor))
    inverse_root = gl.rsqrt(gl.abs(beta))
    return beta * inverse_root, gl.abs(beta) * inverse_root
