"""The switch that sends PyTorch's own losses to our kernels."""
