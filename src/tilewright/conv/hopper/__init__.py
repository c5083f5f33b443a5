"""The `hopper` backend: an implicit GEMM in Gluon, with TMA and wgmma."""
