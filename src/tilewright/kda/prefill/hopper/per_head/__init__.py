"""The kernels for a gate for each head, which scan on the raw q and k.

One decay for all channels commutes with the sum over them. So q and k stay as TMA brings them, and the decays
and the norms scale only the small results. For a chunk that meets the state `S`, the scan computes

    y = v + recall * (k @ S)         what the state misses of each value
    u = solve @ y                    what each token writes, given all before it
    o = read * (q @ S) + qk @ u
    S = decay * S + k.T @ (write * u)

Here `recall`, `read` and `write` have one number for each token, and `decay` one for the whole chunk.
"""
