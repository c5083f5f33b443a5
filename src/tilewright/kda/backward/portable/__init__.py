"""KDA's gradients, in plain Triton. The forward pass saves only its inputs, so all else is made again.

With q and k as the recurrence uses them, a chunk that meets the state `S` does

    y = v + w @ S;    r = y + solve @ (beta y);    u = beta r
    o = q' @ S + qk @ u;    S = decay S + k'.T @ u

Here `q'` and `-w` are q and k decayed since the chunk's start, and `k'` is k decayed until its end. `qk`
holds the decayed products of pairs of tokens, and `solve` comes from those of k with k. The state's gradient
`dS` obeys the transposed recurrence, from the last chunk to the first:

    y = qk.T @ do + k' @ dS;    du = y + solve.T @ (beta y);    dv = beta du
    dS = decay dS + q'.T @ do + w.T @ dv

`prepare` makes those operands, `scan` runs both recurrences, and then `values` and `keys` turn each
chunk's `S`, `dS`, `r` and `du` into its tokens' gradients. With a gate for each head, `shared_keys` takes
the place of `keys`.
"""
