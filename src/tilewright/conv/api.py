"""`tw.conv1d` and `tw.conv_transpose1d`: the user's arguments in, one flat call out."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.conv import op
from tilewright.conv.problem import ConvInputs, ConvOptions
from tilewright.epilogues.api import BoundEpilogue, Epilogue, as_bound
from tilewright.runtime.compat import is_any_autocast_enabled
from tilewright.runtime.modes import autocast

Size = int | Sequence[int]
AnyEpilogue = Epilogue | BoundEpilogue | None


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    epilogue: AnyEpilogue = None,
    backend: str = "auto",
) -> Any:
    """`epilogue(torch.nn.functional.conv1d(...))`, with the sum and the epilogue in float32.

    Args:
        input: [B, C, T] or [C, T], with any strides. Channels-last is fastest.
        weight: [N, C / groups, K], in the input's dtype.
        bias: [N].
        padding: A number, "same", "valid", or `(left, right)`.
        epilogue: Made with `@tw.epilogue`. Its operands broadcast against the output.
        backend: "auto" for the fastest that takes the call, "triton" or "torch".

    Returns:
        The output, [B, N, T'] or [N, T'], channels-last in memory; or a tuple of them, if the epilogue
        returns one.
    """
    inputs = ConvInputs(input, weight, None, bias)
    return convolve(inputs, False, stride, padding, 0, dilation, groups, epilogue, backend)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    *,
    epilogue: AnyEpilogue = None,
    backend: str = "auto",
) -> Any:
    """`epilogue(torch.nn.functional.conv_transpose1d(...))`. The rest is as in `conv1d`.

    Args:
        weight: [C, N / groups, K], in the input's dtype.
        padding: What is cropped from each end of the output: a number, or `(left, right)`.
    """
    inputs = ConvInputs(input, weight, None, bias)
    return convolve(inputs, True, stride, padding, output_padding, dilation, groups, epilogue, backend)


def convolve(
    inputs: ConvInputs[Tensor],
    transposed: bool,
    stride: Size,
    padding: Size | str,
    output_padding: Size,
    dilation: Size,
    groups: int,
    epilogue: AnyEpilogue,
    backend: str,
) -> Any:
    graph, several, operands, numbers = as_bound(epilogue)
    x, weight, magnitude, bias = inputs
    for name, tensor in (("input", x), ("weight", weight), ("bias", x if bias is None else bias)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if is_any_autocast_enabled():
        x, weight = autocast(x), autocast(weight)
    taps = weight.shape[-1] if weight.ndim else 1
    options = conv_options(
        transposed, taps, stride, padding, output_padding, dilation, groups, graph, numbers
    )
    outputs = op.call((x, weight, magnitude, bias, *operands), options, backend)
    return tuple(outputs) if several else outputs[0]


def conv_options(
    transposed: bool,
    taps: int,
    stride: Size,
    padding: Size | str,
    output_padding: Size,
    dilation: Size,
    groups: int,
    graph: str,
    numbers: tuple[float, ...],
) -> ConvOptions:
    stride, dilation = _single("stride", stride), _single("dilation", dilation)
    if isinstance(padding, str) and not transposed:
        left, right = _named_padding(padding, taps, stride, dilation)
    elif isinstance(padding, tuple | list) and len(padding) == 2:
        left, right = _single("padding", padding[0]), _single("padding", padding[1])
    else:
        left = right = _single("padding", padding)
    extra, groups = _single("output_padding", output_padding), _single("groups", groups)
    return ConvOptions(transposed, stride, left, right, extra, dilation, groups, graph, numbers)


def _single(name: str, size: Any) -> int:
    number = size[0] if isinstance(size, tuple | list) and len(size) == 1 else size
    if isinstance(number, int | torch.SymInt):
        return number  # type: ignore[return-value]
    if not hasattr(number, "__index__"):
        raise TypeError(f"{name} must be an integer, or a sequence of one, got {size!r}")
    return operator.index(number)


def _named_padding(name: str, taps: int, stride: int, dilation: int) -> tuple[int, int]:
    if name == "valid":
        return 0, 0
    if name != "same":
        raise ValueError(f'padding must be "same" or "valid" if it is a string, got {name!r}')
    if stride != 1:
        raise ValueError(f'padding="same" needs a stride of 1, got {stride}')
    total = dilation * (taps - 1)
    return total // 2, total - total // 2
