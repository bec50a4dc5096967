"""Attention's values and gradients on the host, by the steps that the CPU would take."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten


class Attention(NamedTuple):
    """CPU tensors, laid out as (batch, head, position, feature)."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    diagonal: int | None  # query i sees the keys up to i + diagonal, or all of them
    scale: float | None
    dropped: Tensor | None  # dropout's factor for each weight

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output, and the logarithm of each softmax's denominator."""
        if self._is_fused:
            output, sums = aten._scaled_dot_product_flash_attention_for_cpu(
                self.query, self.key, self.value, **self._fused_options()
            )
            return output, sums
        scores = self._scores(*self._scaled())
        weights = self._drop(aten._safe_softmax(scores, -1))
        return weights @ self._for_each_head(self.value), scores.logsumexp(-1)

    def backward(
        self, gradient: Tensor, output: Tensor, sums: Tensor, *, for_bias: bool
    ) -> tuple[Tensor, ...]:
        """The gradients of the query, key and value, and of the bias if it is asked for."""
        if self._is_fused and not for_bias:
            saved = self.query, self.key, self.value, output, sums.mT.contiguous().mT
            return tuple(
                aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    gradient, *saved, **self._fused_options()
                )
            )
        gradient, (query, key), (to_query, to_key) = gradient.float(), self._scaled(), self._roots
        weights = aten._safe_softmax(self._scores(query, key), -1)
        of_weights = self._drop(gradient @ self._for_each_head(self.value).mT)
        of_scores = aten._softmax_backward_data(of_weights, weights, -1, weights.dtype)
        return (
            of_scores @ key * to_query,
            self._for_each_group((query.mT @ of_scores).mT * to_key),
            self._for_each_group(self._drop(weights).mT @ gradient),
            *([of_scores] if for_bias else []),
        )

    @property
    def _is_fused(self) -> bool:
        same_width = self.query.size(3) == self.value.size(3)
        return self.dropped is None and same_width and self.query.numel() * self.key.numel() > 0

    def _fused_options(self) -> dict[str, object]:
        is_causal = self.diagonal == 0
        bias = self.bias if is_causal else self._masked(self.bias)
        return {"dropout_p": 0.0, "is_causal": is_causal, "attn_mask": bias, "scale": self.scale}

    def _masked(self, scores: Tensor | None) -> Tensor | None:
        if self.diagonal is None:
            return scores
        shape = self.query.size(2), self.key.size(2)
        hidden = self.query.new_full(shape, -math.inf).triu(self.diagonal + 1)
        return hidden if scores is None else scores + hidden

    @property
    def _roots(self) -> tuple[float, float]:
        """The scale, shared between the query and the key."""
        scale = 1 / math.sqrt(self.query.size(3)) if self.scale is None else self.scale
        root = math.sqrt(abs(scale))
        return math.copysign(root, scale), root

    def _scaled(self) -> tuple[Tensor, Tensor]:
        to_query, to_key = self._roots
        return self.query.float() * to_query, self._for_each_head(self.key) * to_key

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        scores, bias = query @ key.mT, self._masked(self.bias)
        return scores if bias is None else scores.add_(bias)

    def _drop(self, weights: Tensor) -> Tensor:
        return weights if self.dropped is None else weights * self.dropped

    def _for_each_head(self, grouped: Tensor) -> Tensor:
        return grouped.float().repeat_interleave(self.query.size(1) // grouped.size(1), 1)

    def _for_each_group(self, gradient: Tensor) -> Tensor:
        return torch.unflatten(gradient, 1, (self.key.size(1), -1)).sum(2)
