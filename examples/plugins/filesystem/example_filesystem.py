"""Serves `store://name` from the directory that $EXAMPLE_STORE names."""

import os

from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

OBSRT_PLUGIN_API = 1


def register(registry):
    registry.filesystem("store", StoreFileSystem)


class StoreFileSystem(DirFileSystem):
    protocol = "store"

    def __init__(self):
        super().__init__(os.environ["EXAMPLE_STORE"], LocalFileSystem(auto_mkdir=True))
