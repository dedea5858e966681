"""Row-by-row comparison of two implementations."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from isonorm.audit import bits
from isonorm.audit.probe import Case

CASES = (Case((1, 4096)), Case((2048, 4096)), Case((2048, 3584), torch.float16))
# Kernels that compute the same result, and differ only in the output buffer.
EQUIVALENT_KERNELS = {"rms_norm_into": "rms_norm", "add_rms_norm_in_place": "add_rms_norm"}


class Difference(NamedTuple):
    """The result of one comparison.

    `rows` holds the indices of the differing rows, and `ulps` the maximum distance. `problem` is the reason why the
    results could not be compared, or is empty.
    """

    kernel: str
    input: str
    rows: list[int]
    ulps: float
    problem: str = ""


def compute_difference(kernel: str, case: Case, first: Sequence[Tensor], second: Sequence[Tensor]) -> Difference:
    signatures = [[(tuple(result.shape), result.dtype) for result in results] for results in (first, second)]
    if signatures[0] != signatures[1]:
        return Difference(kernel, str(case), [], torch.inf, f"outputs are {signatures[0]} and {signatures[1]}")
    pairs = list(zip(first, second, strict=True))
    mismatches = [bits.to_canonical_bits(left) != bits.to_canonical_bits(right) for left, right in pairs]
    differing_rows = torch.cat(mismatches, -1).any(-1)
    ulps = max(float(bits.compute_ulp_distance(left, right).max()) for left, right in pairs)
    return Difference(kernel, str(case), differing_rows.nonzero().flatten().tolist(), ulps)
