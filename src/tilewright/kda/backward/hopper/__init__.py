"""The backward pass on Hopper, in Gluon. docs/training.md derives it.

It works on *blocks* of two chunks, and keeps a state and its gradient only for each block.

1. `prepare` makes the forward scan's operands again, with the forward pass's device functions.
2. `scan` runs twice, side by side. Forwards, it stores each block's entering state `S` and its writes `u`.
   In reverse, it stores the gradient `dS` of each block's leaving state, and the gradient `dv` of the values.
3. `keys` turns those into the gradients of q, k, g and beta. With a gate for each head, `shared_keys` does.

Given `u` and `dv`, a block is plain gated linear attention. k writes `u`, and two *readers* see the state: q,
whose reading has the gradient `do`, and k, whose reading has `-dv`.
"""
