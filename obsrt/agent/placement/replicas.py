"""Tells whether an op runs in one of DataParallel's replicas, which changes what is to blame."""

import dataclasses
import sys
from typing import NamedTuple

import torch

from obsrt.agent.placement.mismatch import Input, Mismatch, Move
from obsrt.base.thread_state import stack


class Replica(NamedTuple):
    number: int
    device: torch.device

    def foreign_inputs(self, mismatch: Mismatch) -> list[Input]:
        """Those on another accelerator."""
        return [
            x for x in mismatch.inputs if not x.tensor.is_cpu and x.tensor.device != self.device
        ]

    def blame(self, mismatch: Mismatch) -> Mismatch:
        if not (foreign := self.foreign_inputs(mismatch)):
            return mismatch
        moves = [Move(each, self.device) for each in foreign]
        reason = f"DataParallel's replica {self.number} runs there"
        return dataclasses.replace(mismatch, moves=moves, device=self.device, reason=reason)


def current_replica() -> Replica | None:
    for frame in stack(sys._getframe()):
        code = frame.f_code
        if code.co_name == "_worker" and code.co_filename.endswith("nn/parallel/parallel_apply.py"):
            return Replica(
                frame.f_locals["i"], torch.device(torch.accelerator.current_device_index())
            )
    return None
