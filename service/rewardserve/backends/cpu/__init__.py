"""The fused layer's kernels, and faster products, for a CPU."""
