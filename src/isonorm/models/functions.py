"""PyTorch's functions, classified by name according to whether their results are batch-invariant."""

from collections.abc import Callable
from typing import Any


def _parse_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These create, move, select or compare values, and round nothing. Dropout is randomness that the caller asked for.
EXACT = _parse_names("""
    abs absolute alias all amax amin any argmax argmin argwhere as_strided as_tensor atleast_1d atleast_2d bernoulli
    block_diag broadcast_tensors broadcast_to cat ceil chunk clamp clamp_max clamp_min clip clone concat concatenate
    contiguous copy cpu cuda detach diag diag_embed diagonal dropout dropout1d dropout2d embedding empty empty_like
    expand expand_as eye fill flatten flip floor full full_like gather get getitem hardtanh hstack index_copy
    index_fill index_put index_select masked_fill masked_scatter masked_select max max_pool1d max_pool2d max_pool3d
    maximum meshgrid min minimum moveaxis movedim nan_to_num narrow neg new new_empty new_full new_ones new_tensor
    new_zeros normal ones ones_like pad permute pixel_shuffle pixel_unshuffle pos rand rand_like randn randn_like relu
    relu6 repeat repeat_interleave requires_grad reshape reshape_as roll round scatter select set setitem sign split
    split_with_sizes squeeze stack swapaxes swapdims t take take_along_dim tensor tensor_split threshold tile
    transpose tril triu trunc unbind unflatten unfold uniform unsqueeze view view_as view_as_complex view_as_real
    vstack where zero zeros zeros_like arange linspace complex conj real imag
""")
CASTS = _parse_names("to type type_as float double half bfloat16")
# In eager mode, an element of the result does not depend on its index or on the tensor's shape. Inductor rounds these
# differently, by fusing them or through its own implementations.
ELEMENTWISE = _parse_names("""
    add radd sub rsub subtract mul rmul multiply div rdiv divide truediv rtruediv true_divide floor_divide floordiv
    remainder mod fmod reciprocal square sqrt exp log log2 log10 log1p expm1 sin cos tanh erf outer leaky_relu
    avg_pool1d avg_pool2d avg_pool3d interpolate grid_sample polar
""")
# On a CPU these compute the tail of each loop with scalar code, which rounds differently from their SIMD code.
TAIL_DEPENDENT = _parse_names("""
    sigmoid softplus mish elu selu celu hardswish hardsigmoid softsign pow rpow rsqrt exp2 sinh cosh atan2 addcmul
    addcdiv lerp
""")
MULTIPLY_ADDS = _parse_names("add sub mul")  # tail-dependent with `alpha` or with complex operands
# The order of summation depends on the shape. CONTRACTIONS have no equivalent, and always take floating-point operands.
CONTRACTIONS = _parse_names("""
    bmm baddbmm einsum tensordot bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    scaled_dot_product_attention multi_head_attention_forward group_norm batch_norm instance_norm grouped_mm scaled_mm
    lstm gru embedding_bag
""")
REDUCTIONS = CONTRACTIONS | _parse_names("""
    linear matmul rmatmul mm mv addmm dot sum mean softmax log_softmax logsumexp layer_norm rms_norm normalize norm
    linalg_norm linalg_vector_norm var std var_mean std_mean prod cumsum cumprod cosine_similarity cdist index_add
    scatter_add scatter_reduce fft_fft fft_rfft fft_irfft fft_fftn fft_ifft adaptive_avg_pool1d adaptive_avg_pool2d
""")
ACTIVATIONS = _parse_names("silu gelu glu logsigmoid log_sigmoid")  # tail-dependent, and have no scalar route
SHAPE_DEPENDENT = TAIL_DEPENDENT | MULTIPLY_ADDS | REDUCTIONS | ACTIVATIONS
ROUNDING = SHAPE_DEPENDENT | ELEMENTWISE

_IN_PLACE_OPERATORS = {f"__i{name}__": name for name in ("add", "sub", "mul", "div", "truediv", "pow", "mod")}


def get_function_name(function: Callable[..., Any]) -> str:
    """Return the name that a function shares with its method, operator and in-place forms, such as "add"."""
    name = getattr(function, "__name__", "")
    return _IN_PLACE_OPERATORS.get(name) or name.strip("_")


def is_in_place(function: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    name = getattr(function, "__name__", "")
    return (
        name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace", False)
    )
