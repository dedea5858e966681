"""The registry of probes, by name and in execution order. Probes that can leave a GPU unusable come last."""

from isonorm.audit.probes import layouts, numerics, quantization, runtime

PROBES = {
    probe.name: probe
    for probe in (
        numerics.check_typical_input,
        numerics.check_cancellation,
        numerics.check_overflow,
        numerics.check_underflow,
        numerics.check_float32_residual,
        numerics.check_cast_order,
        numerics.check_rounded_sum,
        numerics.check_gemma_offset,
        numerics.check_fusion_rounding,
        numerics.check_parameter_dtype,
        layouts.check_batch_invariance,
        layouts.check_grid_limit,
        layouts.check_int32_stride,
        layouts.check_int32_offset,
        layouts.check_strided_heads,
        layouts.check_packed_qkv_in_place,
        layouts.check_transposed_input,
        layouts.check_misaligned_tensors,
        layouts.check_odd_width,
        layouts.check_empty_batch,
        layouts.check_aliasing,
        quantization.check_zero_scale,
        quantization.check_double_rounding,
        quantization.check_scale_precision,
        quantization.check_fp8_maximum,
        quantization.check_token_padding,
        quantization.check_nan_isolation,
        quantization.check_scale_padding,
        quantization.check_scale_layout,
        quantization.check_fp4_magnitude,
        runtime.check_store_hazards,
        runtime.check_recompilation,
        runtime.check_torch_compile,
        runtime.check_non_current_device,
        runtime.check_graph_replay,
        runtime.check_float_scale_in_graph,
        runtime.check_early_read,
    )
}
