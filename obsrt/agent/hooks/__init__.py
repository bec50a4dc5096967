"""What is patched into torch, to see what is not an op."""
