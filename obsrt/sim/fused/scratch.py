"""The buffers that CUDA's attention kernels hold on an A100 only while they run."""

import torch
from torch import Tensor

from obsrt.sim.fused.choice import HALVES, is_strictly_deterministic
from obsrt.sim.fused.kernel import floats

_MULTIPROCESSORS = 108


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def round_up(size: int, tile: int) -> int:
    return tiles(size, tile) * tile


def _flash_width(width: int) -> int:
    return round_up(width, 32 if width <= 128 else 64)


def _key_splits(jobs: int, key_tiles: int) -> int:
    """Into how many parts flash attention cuts the keys when too few jobs would fill the GPU."""
    slots = 2 * _MULTIPROCESSORS
    if not jobs or not key_tiles or jobs >= 0.8 * slots:
        return 1
    busy = {
        parts: jobs * parts / round_up(jobs * parts, slots)
        for parts in range(1, min(key_tiles, 128) + 1)
        if parts == 1 or tiles(key_tiles, parts) < tiles(key_tiles, parts - 1)
    }
    enough = 0.85 * max(busy.values())
    return min(parts for parts, share in busy.items() if share >= enough)


def flash_forward(query: Tensor, key: Tensor, dropout: float) -> list[Tensor]:
    batch, heads, length, width = query.shape
    if length == 1:  # a group's heads stand in for positions
        heads, length = key.size(1), heads // key.size(1)
    key_tiles = tiles(key.size(2), 256 if width <= 64 else 128 if width <= 128 else 64)
    parts = 1 if dropout else _key_splits(batch * heads * tiles(length, 64), key_tiles)
    rows = parts * batch * heads * length
    return [floats(query, rows), floats(query, rows, _flash_width(width))] if parts > 1 else []


def flash_backward(query: Tensor) -> list[Tensor]:
    batch, heads, length, width = query.shape
    rows = batch * heads * round_up(length, 128)
    parts = tiles(_MULTIPROCESSORS, batch * heads or 1) if is_strictly_deterministic() else 1
    return [floats(query, rows), floats(query, parts, rows, _flash_width(width))]


def efficient_forward(output: Tensor) -> list[Tensor]:
    in_registers = output.dtype not in HALVES or output.size(3) <= 128
    return [] if in_registers else [floats(output, output.numel())]


def efficient_backward(query: Tensor, value: Tensor) -> list[Tensor]:
    batch, heads, length, width = query.shape
    widest, is_half = max(width, value.size(3)), query.dtype in HALVES
    if not is_half:  # the output times its gradient, which is summed and freed at once
        floats(query, batch, heads, length, value.size(3))
    rows = 64 if widest <= 64 else 128
    columns = 128 if is_half and 64 < widest <= 128 else 64
    each_head = tiles(length, rows) * tiles(width, columns) * (rows * columns + 4)
    if is_half and widest > 128:
        parts = max(1, min(tiles(value.size(2), columns), 200 // (batch * heads or 1)))
        each_head += parts * columns * (round_up(width, rows) + round_up(value.size(3), rows))
    return [floats(query, batch, heads, length), floats(query, batch, heads, each_head)]


def ungrouped(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Each head's gradients for a key and value that a group shares, before they are summed."""
    if key.size(1) == query.size(1):
        return []
    return [each.new_empty(*query.shape[:2], *each.shape[2:]) for each in (key, value)]


def packed(tensor: Tensor) -> list[Tensor]:
    """The copy that a backward kernel makes of what is not stored position by position."""
    is_packed = tensor.transpose(1, 2).is_contiguous()
    return [] if is_packed else [torch.empty_like(tensor)]
