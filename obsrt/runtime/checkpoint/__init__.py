"""Lists a checkpoint's tensors and reads them one by one, without running code from it."""

import fnmatch
import json
import os

import torch

from obsrt.agent.devices.device_name import DeviceName
from obsrt.base.errors import CheckpointError, DeviceError
from obsrt.base.text import nearest, size, table
from obsrt.io import filesystems
from obsrt.runtime.checkpoint import distributed, safetensors, torch_save
from obsrt.runtime.checkpoint.stored import Stored, beside, blaming, read_index

# In a directory, the first of these that matches anything is the checkpoint.
_PATTERNS = (
    distributed.INDEX,
    distributed.RANK_INDEXES,
    "*.safetensors.index.json",
    "*.safetensors",
    "*.bin.index.json",
    "pytorch_model.bin",
    "*.pt",
    "*.pth",
    "*.ckpt",
)


class CheckpointReader:
    """A file or a directory, by path or URI. It keeps no file open between calls."""

    def __init__(self, path: filesystems.Path) -> None:
        self.path = os.fspath(path)
        self._tensors = dict(sorted(_list(self.path).items()))

    def has_tensor(self, name: str) -> bool:
        return name in self._tensors

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: each.shape for name, each in self._tensors.items()}

    def dtypes(self) -> dict[str, torch.dtype]:
        return {name: each.dtype for name, each in self._tensors.items()}

    def debug_string(self) -> str:
        """A line for each tensor, and their total."""
        rows = [
            (name, str(each.dtype).removeprefix("torch."), str(list(each.shape)), size(each.nbytes))
            for name, each in self._tensors.items()
        ]
        total = size(sum(each.nbytes for each in self._tensors.values()))
        count = f"{len(rows)} tensor{'s' * (len(rows) != 1)}"
        return "\n".join([*table(rows, "<<<>", indent=""), f"{count}, {total}"])

    def get_tensor(self, name: str, device: object = "cpu") -> torch.Tensor:
        """Reads that tensor's bytes and no others."""
        if name not in self._tensors:
            meant = nearest(name, self._tensors, cutoff=0.6)
            hint = f" Did you mean {meant!r}?" if meant else ""
            raise CheckpointError(f"{self.path} has no tensor {name!r}.{hint}")
        target, stored = _torch_device(device), self._tensors[name]
        with blaming(stored.path):
            tensor = stored.read()
        return tensor.to(target)


def _torch_device(device: object) -> torch.device:
    name = DeviceName.parse(device)
    if name.type in (None, "CPU"):
        return torch.device("cpu")
    if name.type != "GPU" or (name.index or 0) >= torch.cuda.device_count():
        raise DeviceError(f"no device matches {name}.")
    return torch.device("cuda" if name.index is None else f"cuda:{name.index}")


def _list(path: str) -> dict[str, Stored]:
    with blaming(path):
        names = filesystems.names_in(path)
        if names is None:
            return _list_file(path)
        found = next(filter(None, (fnmatch.filter(names, each) for each in _PATTERNS)), None)
        if found is None:
            raise ValueError("that directory holds no checkpoint")
        paths = [os.path.join(path, each) for each in sorted(found, key=lambda x: (len(x), x))]
        if found[0].endswith(distributed.INDEX):
            return distributed.list_indexes(paths)
        if found[0].endswith(".safetensors") and (joined := safetensors.list_parts(paths)):
            return joined
        if found[1:]:
            raise ValueError(f"it holds several checkpoints. Name one of {', '.join(found[:10])}")
        return _list(paths[0])


def _list_file(path: str, is_shard: bool = False) -> dict[str, Stored]:
    name = os.path.basename(path)
    if name == distributed.INDEX or fnmatch.fnmatch(name, distributed.RANK_INDEXES):
        return distributed.list_indexes([path])
    with filesystems.open_file(path) as file:
        head = file.read(64)
    if head.startswith(torch_save.ZIP_MAGIC):
        return torch_save.list_zip(path)
    if torch_save.LEGACY_MAGIC in head:
        return torch_save.list_legacy(path)
    if name.lower().endswith(".json") and not is_shard:
        return _list_shards(path)
    if safetensors.is_head(head):
        return safetensors.list_file(path)
    if head.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer. Fetch the file with: git lfs pull")
    raise ValueError("it is cut short, or not from torch.save or safetensors")


def _list_shards(index: str) -> dict[str, Stored]:
    with filesystems.open_file(index) as file:
        content = json.loads(read_index(file))
    if not isinstance(content, dict) or "weight_map" not in content:
        raise ValueError("it has no weight_map, so it is not the index of a sharded checkpoint")
    shards: dict[str, dict[str, Stored]] = {}
    found = {}
    for name, shard in content["weight_map"].items():
        path = beside(index, shard)
        with blaming(path):
            if shard not in shards:
                shards[shard] = _list_file(path, is_shard=True)
            if name not in shards[shard]:
                raise ValueError(f"the index says that it holds {name!r}, and it does not")
        found[name] = shards[shard][name]
    return found
