"""Filesystems by URI scheme, and the checkpoint reader."""
