"""Remote devices: a context and its workers."""
