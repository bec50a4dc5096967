"""Adds the op `example::soft_clip`."""

OBSRT_PLUGIN_API = 1


def register(registry):
    registry.op_library("example_op_library")
