"""The TMA views of a call's tensors and of its prepared operands, for the forward and backward passes."""

from tilewright.kda.intra_chunk.plan import CHUNK, DIM
from tilewright.kda.prefill.hopper.streamed.scratch import IMAGE, IMAGE_ROW
from tilewright.primitives.gluon import WIDEST_SWIZZLE, tensor_map
from tilewright.primitives.strided import Strided
from tilewright.runtime.kernel import TensorMap
from tilewright.runtime.tensors import Buffer


def chunk_map(x: Strided, shape: tuple[int, ...], width: int) -> TensorMap:
    """The view that `load_chunk` describes, of a tensor with this batch, tokens and heads."""
    (batch, tokens, heads), strides = shape, [n * x.strides.vector.value for n in x.strides[:3]]
    extents, box = (batch, heads, DIM // width, tokens, width), (1, 1, DIM // width, CHUNK, width)
    return tensor_map(x.data, extents, (strides[0], strides[2], width, strides[1], 1), box)


def rows_map(x: Strided, shape: tuple[int, ...], rows: int = CHUNK) -> TensorMap:
    """A view whose axes are batch, head, token and channel. A box is as wide as the swizzle."""
    (batch, tokens, heads), strides = shape, [n * x.strides.vector.value for n in x.strides[:3]]
    box = (1, 1, rows, WIDEST_SWIZZLE // x.data.dtype.itemsize)
    return tensor_map(x.data, (batch, heads, tokens, DIM), (strides[0], strides[2], strides[1], 1), box)


def image_map(data: Buffer, images: int, pitch_bytes: int, loaded_bytes: int, box_bytes: int) -> TensorMap:
    """A view of images of shared memory. The rows of a box that lie outside its image are not read."""
    row = IMAGE_ROW.value
    shape, box = (images, loaded_bytes // (2 * row), row), (1, box_bytes // (2 * row), row)
    return TensorMap(data, shape, (pitch_bytes // 2, row, 1), box, IMAGE.value)
