"""The kernels in PyTorch's dispatcher, native and in Python."""
