"""Activates and sums gates in one warp, with a token in each lane.

It takes a batch of four chunks, or of four heads. One alone would be a chain of 400 cycles of latency.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.gates import LIFT, activate_betas, activate_gates
from tilewright.kda.intra_chunk.slices import CHUNK
from tilewright.kda.prefill.hopper.per_head.stages import HeadStage

AT_ONCE = gl.constexpr(4)
BY_MEMBER = gl.constexpr(gl.BlockedLayout([AT_ONCE.value, 1], [1, 32], [1, 1], [0, 1]))


@gluon.jit
def batch_indices() -> tuple[gl.tensor, gl.tensor]:
    """The member of the batch and the token of the chunk, ready to broadcast."""
    member, token = (
        gl.arange(0, AT_ONCE, gl.SliceLayout(1, BY_MEMBER)),
        gl.arange(0, CHUNK, gl.SliceLayout(0, BY_MEMBER)),
    )
    return member[:, None], token[None, :]


@gluon.jit
def activate_batch(
    tokens: Tokens, g: gl.tensor, beta: gl.tensor, rate: gl.tensor, bias: gl.tensor, live: gl.tensor
) -> gl.tuple:
    """Each member's `log_decay`, and then each member's `beta`."""
    lifted = activate_gates(tokens.gates, g, rate, bias, live, gl.float32)
    log_decays = gl.associative_scan(lifted * (1 / LIFT), 1, plus)
    return members_of(log_decays), members_of(activate_betas(tokens.betas, beta, live))


@gluon.jit
def store_first(batch: gl.tuple, stage: HeadStage) -> gl.tuple:
    """Stores the first member in the stage, and returns the batch with the next one in front."""
    log_decays, betas = batch
    stage.log_decay.store(log_decays[0])
    stage.beta.store(betas[0])
    return rotated(log_decays), rotated(betas)


@gluon.jit
def members_of(x: gl.tensor) -> gl.tuple:
    even, odd = x.permute(1, 0).reshape(CHUNK, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@gluon.jit
def rotated(members: gl.tuple) -> gl.tuple:
    return members[1], members[2], members[3], members[0]


@gluon.jit
def plus(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b
