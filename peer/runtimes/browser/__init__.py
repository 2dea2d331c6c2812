"""GPUs that browsers lend: a provider's second runtime, whose jobs are `wgsl` and `onnx` tasks."""
