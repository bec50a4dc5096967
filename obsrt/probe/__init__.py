"""The native and the Python probe, what they share, and the cache of native builds."""
