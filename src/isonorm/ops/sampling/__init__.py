"""`log_softmax` and `token_logprobs`: log-probabilities from logits."""
