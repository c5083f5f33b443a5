"""The `ampere` backend, which filters on the tensor cores of any NVIDIA GPU from sm_80 on."""
