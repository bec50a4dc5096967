"""Reads a host's processes: their counts, their stalls and their ends."""
