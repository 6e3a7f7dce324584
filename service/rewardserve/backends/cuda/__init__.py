"""The fused layer's kernels, CUDA graphs and FlashAttention, for a GPU."""
