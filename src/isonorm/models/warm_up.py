"""`warm_up(model)`."""

import itertools
from typing import Any

import torch


def warm_up(model: Any, **generate_options: Any) -> None:
    """Compile every kernel that a patched transformers model needs to generate from text, for any batch and length.

    One call compiles a kernel for every row count. But a single sequence, a single token and padding each change which
    dimensions merge or which tensors are present, so every combination of those is run once.

    Args:
        model: A patched transformers model.
        generate_options: The options that serving will pass to `generate`, such as `cache_implementation`.

    Raises:
        TypeError: `model` has no `generate` method.
    """
    if not callable(getattr(model, "generate", None)):
        raise TypeError(f"model is a {type(model).__name__}, which has no generate; call it with batch sizes 1 and 2")
    options = {"do_sample": False, "pad_token_id": 0} | generate_options
    options |= {"max_new_tokens": 2, "min_new_tokens": 2, "max_length": None}
    lengths = {1, 3}
    if chunk_size := options.get("prefill_chunk_size"):
        lengths |= {chunk_size + 1, chunk_size + 3}
    with torch.random.fork_rng([model.device] * (model.device.type != "cpu")):
        for batch_size, length, padding in itertools.product((1, 2), sorted(lengths), (0, 1)):
            if padding < length:
                mask = torch.ones(batch_size, length, dtype=torch.int64, device=model.device)
                mask[0, :padding] = 0
                model.generate(input_ids=mask.clone(), attention_mask=mask, **options)
