"""The attention benchmark's cases: sequence lengths, memory traffic and FLOP counts."""

from typing import NamedTuple

import torch

from isonorm.core.int_math import round_up

QUERY_HEAD_COUNT, KV_HEAD_COUNT, PAGE_SIZE = 32, 8, 16
HEAD_DIMS = (128, 64, 256)  # in execution order
VOCAB_SIZE = 151936
MIN_RAGGED_LENGTH = 200
OPERATIONS = ("decode", "ragged-decode", "prefill", "mixed", "fp8-decode", "fp8-prefill", "backward", "logprobs")


class AttentionCase(NamedTuple):
    """One of `OPERATIONS` on `batch_size` sequences of up to `length` keys.

    "ragged-decode" spaces the lengths geometrically. "mixed" replaces the longest sequence's query by a prefill chunk
    of a quarter of its keys. "backward" runs the forward and backward passes on packed keys; the others use a paged KV
    cache. "logprobs" has `batch_size` rows of `length` logits, and a `head_dim` of 0.
    """

    name: str
    batch_size: int
    length: int
    head_dim: int = 0
    dtype: torch.dtype = torch.bfloat16

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.batch_size, self.length, self.head_dim) if self.head_dim else (self.batch_size, self.length)

    @property
    def is_fp8(self) -> bool:
        return self.name.startswith("fp8")

    @property
    def is_uniform(self) -> bool:
        return self.name not in ("ragged-decode", "mixed")

    def get_key_lengths(self) -> list[int]:
        if self.is_uniform:
            return [self.length] * self.batch_size
        ratio = min(MIN_RAGGED_LENGTH / self.length, 0.5) ** (1 / max(self.batch_size - 1, 1))
        # Shuffled, since a sorted batch would hide load imbalance. The longest sequence stays first.
        exponents = 1 + torch.randperm(self.batch_size - 1, generator=torch.Generator().manual_seed(0))
        return [max(1, round(self.length * ratio**exponent)) for exponent in (0, *exponents.tolist())]

    def get_query_lengths(self) -> list[int]:
        if self.name.endswith("decode"):
            return [1] * self.batch_size
        if self.name == "mixed":
            return [max(1, self.length // 4)] + [1] * (self.batch_size - 1)
        return [self.length] * self.batch_size

    def count_input_elements(self) -> int:
        """Return the size of one set of inputs, including the unused slots of each sequence's last page."""
        if self.name == "logprobs":
            return self.batch_size * self.length
        slot_count = sum(round_up(length, PAGE_SIZE) for length in self.get_key_lengths())
        query_count = sum(self.get_query_lengths()) * (2 if self.name == "backward" else 1)  # q and dy
        return (2 * slot_count * KV_HEAD_COUNT + query_count * QUERY_HEAD_COUNT) * self.head_dim

    def count_bytes_moved(self) -> int:
        """Return the minimum memory traffic: each input read once and each output written once, in each pass."""
        if self.name == "logprobs":
            return self.batch_size * (self.length * self.dtype.itemsize + torch.int64.itemsize + torch.float32.itemsize)
        kv_bytes = 2 * sum(self.get_key_lengths()) * KV_HEAD_COUNT * (1 if self.is_fp8 else self.dtype.itemsize)
        query_and_output_bytes = 2 * sum(self.get_query_lengths()) * QUERY_HEAD_COUNT * self.dtype.itemsize
        return (kv_bytes + query_and_output_bytes) * self.head_dim * (3 if self.name == "backward" else 1)

    def count_flops(self) -> int:
        """Count the unmasked FLOPs of the two forward GEMMs, and of the five backward ones, as FlashAttention does."""
        if self.name == "logprobs":
            return 0
        lengths = zip(self.get_query_lengths(), self.get_key_lengths(), strict=True)
        score_count = sum(queries * keys - queries * (queries - 1) // 2 for queries, keys in lengths)
        return 2 * score_count * QUERY_HEAD_COUNT * self.head_dim * (7 if self.name == "backward" else 2)


# The `(batch_size, length)` pairs of each operation.
_Shapes = dict[str, list[tuple[int, int]]]
_GPU_SHAPES: _Shapes = {
    "decode": [
        *((1, length) for length in (200, 4096, 16000, 128000)),
        *((4, length) for length in (16000, 128000)),
        (8, 1000),
        *((32, length) for length in (200, 4096, 32768)),
        (128, 1000),
        *((256, length) for length in (200, 4096)),
    ],
    "ragged-decode": [(8, 128000), (64, 8192), (256, 4096)],
    "prefill": [(1, 1024), (8, 1024), (1, 8192), (1, 32768)],
    "mixed": [(32, 2048), (128, 8192)],
    "fp8-decode": [(1, 32768), (32, 4096), (256, 1000)],
    "fp8-prefill": [(1, 4096)],
    "backward": [(8, 1024), (2, 4096), (1, 16384)],
    "logprobs": [(row_count, VOCAB_SIZE) for row_count in (1, 8, 64, 512, 8192)],
}
# Head dimensions 64 and 256 get fewer cases, since cuDNN compiles a kernel for each shape.
_REDUCED_GPU_SHAPES: _Shapes = {
    "decode": [(1, 128000), (32, 4096), (256, 200)],
    "ragged-decode": [(64, 8192)],
    "prefill": [(1, 1024), (1, 32768)],
    "mixed": [(128, 8192)],
    "fp8-decode": [(32, 4096)],
    "backward": [(2, 4096)],
}
_CPU_SHAPES: _Shapes = {
    "decode": [(1, 200), (1, 4096), (8, 1000)],
    "ragged-decode": [(8, 2048)],
    "prefill": [(1, 128), (1, 512)],
    "mixed": [(8, 512)],
    "fp8-decode": [(1, 4096)],
    "fp8-prefill": [(1, 128)],
    "backward": [(1, 256)],
    "logprobs": [(1, VOCAB_SIZE), (64, VOCAB_SIZE)],
}


def select_cases(
    device: torch.device, names: list[str], head_dims: list[int], shapes: list[tuple[int, int]], dtype: torch.dtype
) -> list[AttentionCase]:
    """Return the cases of the operations in `names`, with `shapes` or, if that is empty, the standard shapes."""
    cases = []
    for head_dim in head_dims:
        gpu_shapes = _GPU_SHAPES if head_dim == HEAD_DIMS[0] else _REDUCED_GPU_SHAPES
        standard_shapes = gpu_shapes if device.type == "cuda" else _CPU_SHAPES
        for name in names:
            if name == "logprobs":
                own_shapes = shapes or (_GPU_SHAPES if device.type == "cuda" else _CPU_SHAPES)[name]
                cases += [AttentionCase(name, *shape, 0, dtype) for shape in own_shapes]
            else:
                cases += [
                    AttentionCase(name, *shape, head_dim, dtype) for shape in shapes or standard_shapes.get(name, [])
                ]
    return list(dict.fromkeys(cases))
