"""The `triton` backend of `fused_recurrent_kda`: one kernel that steps token by token."""
