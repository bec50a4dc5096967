"""What a process finds out about its own memory, once that grows or runs out."""
