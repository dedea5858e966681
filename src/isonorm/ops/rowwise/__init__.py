"""Row-wise operations: norms, activations, rotary embedding and quantization."""
