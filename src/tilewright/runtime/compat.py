"""Every private PyTorch interface that Tilewright uses. When a release changes one, mend it here.

Most are here because the public way costs microseconds of host time on every call.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils import _pytree

pytree = _pytree
assert_on_device = torch._assert_async
assume = torch._check
"""Tells the compiler a fact about a size that depends on data."""
increment_version = torch._C._increment_version
spin = torch.cuda._sleep
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_jit_tracing = torch._C._is_tracing
is_transformed = torch._C._are_functorch_transforms_active
"""Says whether this is inside `torch.func.grad`, `torch.vmap` or the like."""
count_dispatch_modes = torch._C._len_torch_dispatch_stack
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
"""Returns the `CUstream` that is current on a device. Builds for the CPU lack it."""
TensorGuards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
"""Compares tensors' shapes, strides, dtypes and devices with those that it was made from."""
CONVOLUTION_METHODS = ("forward", "_conv_forward", "_output_padding")
"""The methods through which a module, or its class, can change what a convolution does."""
WEIGHT_NORM = torch.nn.utils.parametrizations._WeightNorm
_VIRTUAL_KEYS = sum(
    torch._C.DispatchKeySet(torch._C._dispatch_key_parse(name)).raw_repr()
    for name in (
        "Python",
        "Negative",
        "ZeroTensor",
        "Functionalize",
        "FuncTorchBatched",
        "FuncTorchGradWrapper",
    )
)


def is_virtual(x: torch.Tensor) -> bool:
    """Whether only PyTorch's dispatcher knows the tensor's elements: it is a wrapper, or a lazy view."""
    return bool(torch._C._dispatch_keys(x).raw_repr() & _VIRTUAL_KEYS)


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def process_group_named(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined]


def forward_pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def has_other_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)


def dicts_of(module: nn.Module) -> list[dict[Any, Any]]:
    """Its attributes, its parameters, and all else but its class that decides a call without gradients."""
    hooks = module._forward_pre_hooks, module._forward_hooks
    return [vars(module), module._parameters, module._modules, module._buffers, *hooks]


def is_unhooked(module: nn.Module) -> bool:
    """Whether a call of the module runs its class's `forward`, and nothing else."""
    return not (module._forward_pre_hooks or has_other_hooks(module) or "forward" in module.__dict__)


@contextlib.contextmanager
def recording_autograd() -> Iterator[None]:
    """Lets autograd record inside an op, where PyTorch's dispatcher skips it whatever the grad mode."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        yield


def constant_to_dynamo(function: Any) -> Any:
    """Acts as `torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True
    return function
