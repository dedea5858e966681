"""`linear`: GEMM of tensors or of quantized operands."""
