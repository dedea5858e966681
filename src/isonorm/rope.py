"""`Rope`: the tables and options of a rotary position embedding."""

from typing import Any

from torch import Tensor

from isonorm.core.validation import check_flag
from isonorm.recipe import Rotation


class Rope:
    """Rotary position embedding: each column pair `(a, b)` becomes `(a * cos - b * sin, b * cos + a * sin)`.

    Args:
        cos: float32, bfloat16 or float16, with one entry per pair. It has the rank of x and broadcasts against its
            leading dimensions: `[tokens, 1, d / 2]` for x of `[tokens, heads, d]`. If it covers only part of a head,
            the remaining columns are not rotated.
        sin: The same shape as `cos`.
        positions: int32 or int64 indices that broadcast against `x.shape[:-1]`, such as `[tokens, 1]`. The tables
            are then `[max_positions, d / 2]`, and an out-of-range position gives NaN.
        interleaved: Pair adjacent columns, as GPT-J and Wan do. By default, the two halves are paired, as in Llama.
        per_column: The tables have one entry per column, as transformers' and diffusers' do.
        head_size: Split each row into heads of this size. By default, a row is one head.
        round_before: With False, a norm's result is rotated before it is rounded, as vLLM's fused kernel does.

    Raises:
        TypeError: A flag is not True or False. The tensors are validated by the call that uses them.
        ValueError: `head_size` is not an integer of at least 2.
    """

    __slots__ = ("rotation", "tables")

    def __init__(
        self,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor | None = None,
        *,
        interleaved: bool = False,
        per_column: bool = False,
        head_size: int | None = None,
        round_before: bool = True,
    ) -> None:
        if head_size is not None and (not isinstance(head_size, int) or head_size < 2):
            raise ValueError(f"head_size must be an integer of at least 2, got {head_size!r}")
        self.tables = cos, sin, positions
        self.rotation = Rotation(
            interleaved=check_flag("interleaved", interleaved),
            per_column=check_flag("per_column", per_column),
            head_size=head_size or 0,
            round_before=check_flag("round_before", round_before),
        )


def unpack_rope(rope: Any, required: bool = False) -> tuple[Rotation | None, tuple[Any, ...]]:
    """Split a `rope` argument into its `Rotation` and its tensors, `(cos, sin, positions)`."""
    if isinstance(rope, Rope):
        return rope.rotation, rope.tables
    if rope is not None or required:
        raise TypeError(f"rope must be a Rope(cos, sin), got {type(rope).__name__}")
    return None, (None, None, None)


def get_rotary_dim(rotation: Rotation, cos: Tensor) -> int:
    """Return the number of rotated columns per head."""
    return cos.shape[-1] * (1 if rotation.per_column else 2)
