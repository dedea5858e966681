"""Compiles the kernels of a routed model at start-up, so that no request waits for a compiler."""

from collections.abc import Iterable

import torch

import isonorm
from isonorm.integrations.sglang.routes import Route

# One call compiles a kernel for every row count, except that a dimension of size 1 merges with its neighbours.
_TOKEN_COUNTS = (1, 3)


@torch.no_grad()
def warm_up_kernels(routes: Iterable[Route], vocab_size: int, device: torch.device) -> None:
    for route in routes:
        for token_count in _TOKEN_COUNTS:
            route.warm_up(token_count)
    for token_count in _TOKEN_COUNTS:
        logits = torch.zeros(token_count, vocab_size, dtype=torch.float32, device=device)
        isonorm.log_softmax(logits)
        isonorm.log_softmax(logits, temperature=logits.new_ones(token_count, 1))
