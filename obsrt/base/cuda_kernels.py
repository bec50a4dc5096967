"""What PyTorch's CUDA kernels wait for and copy, as its sources have it.

A kernel's `item()` or `copy_` goes through the dispatcher, where the probe sees it. So a simulated
GPU only has to make the same call. A `WAIT` goes straight to CUDA, so there the probe counts the
op itself, once, on any device. Indexing is in sim/csrc, since it also decides what is refused.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Arguments = Any
"""A call's arguments, as attributes with the schema's names."""


class Step(NamedTuple):
    kind: Literal["wait", "read", "unique", "download", "upload", "queued upload"]
    host_side: Callable[[Arguments], Tensor] = lambda a: torch.empty(1)  # of a copy


WAIT, READ, UNIQUE = Step("wait"), Step("read"), Step("unique")


def _copy(kind: Any, count: Callable[[Arguments], int], dtype: torch.dtype = torch.long) -> Step:
    return Step(kind, lambda a: torch.empty(count(a), dtype=dtype))


def _upload_of(name: str) -> Step:
    return Step("upload", lambda a: getattr(a, name))


_DOWNLOAD_A_VALUE = Step("download", lambda a: torch.empty((), dtype=a.self.dtype))
_UPLOAD_LENGTHS = _copy("upload", lambda a: len(a.input_lengths))


class Kernel(NamedTuple):
    overloads: str
    steps: tuple[Step, ...]
    when: Callable[[Arguments], object] = lambda a: True
    since: tuple[int, int] = (0, 0)  # versions of torch
    until: tuple[int, int] = (99, 0)

    @property
    def ops(self) -> list[str]:
        return [f"aten::{name}" for name in self.overloads.split()]


def _on_host(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu


def _compares_values(a: Arguments) -> bool:
    def place(tensor: Tensor) -> object:
        return tensor.data_ptr(), tensor.stride(), tensor.dtype

    return bool(
        a.self.shape == a.other.shape and a.self.numel() and place(a.self) != place(a.other)
    )


def _sorts(a: Arguments) -> bool:
    """Whether isin has too many candidates to try each in turn."""
    count = a.elements.numel()
    return bool(count and a.test_elements.numel() >= int(10 * count**0.145))


def _finds_its_range(a: Arguments) -> bool:
    return bool(a.min == a.max and a.self.numel())


def _matrices(a: Arguments) -> int:
    """Those that matrix_exp needs a series for."""
    return a.self.shape[:-2].numel() if a.self.dim() > 1 and a.self.size(-1) > 1 else 0


# A row of WAIT has no condition: the probe has its own, for an empty input.
KERNELS = (
    Kernel("_local_scalar_dense nonzero nonzero.out masked_select masked_select.out", (WAIT,)),
    Kernel("_unique _unique2 unique_dim unique_consecutive unique_dim_consecutive", (WAIT,)),
    Kernel(
        """_linalg_eigh _linalg_eigh.eigenvalues _linalg_svd _linalg_svd.U linalg_eig linalg_eig.out
        _linalg_eigvals linalg_eigvals.out linalg_ldl_solve linalg_ldl_solve.out""",
        (WAIT,),
    ),
    # A value decides the result, or its size.
    Kernel("equal", (READ,), _compares_values),
    Kernel(
        "repeat_interleave.Tensor",
        (READ, READ),
        lambda a: a.output_size is None and a.repeats.numel(),
    ),
    Kernel("bincount", (_DOWNLOAD_A_VALUE,), lambda a: a.self.numel() and a.self.dtype.is_signed),
    Kernel("bincount", (READ,), lambda a: a.self.numel()),
    Kernel("histc histc.out", (_DOWNLOAD_A_VALUE,) * 2, _finds_its_range, until=(2, 11)),
    Kernel("histc histc.out", (READ, READ), _finds_its_range, since=(2, 12)),
    Kernel(
        "isin.Tensor_Tensor isin.Tensor_Tensor_out",
        (UNIQUE, UNIQUE),
        lambda a: _sorts(a) and not a.assume_unique,
    ),
    Kernel(
        "isin.Tensor_Tensor isin.Tensor_Tensor_out",
        (_copy("upload", lambda a: 1, torch.bool),),
        _sorts,
    ),
    # A tensor is needed as a number.
    Kernel("masked_fill_.Tensor index_fill_.int_Tensor", (READ,), lambda a: not _on_host(a.value)),
    Kernel(
        """_fake_quantize_learnable_per_tensor_affine
        _fake_quantize_learnable_per_tensor_affine_backward
        _fake_quantize_learnable_per_channel_affine_backward""",
        (READ, READ),
    ),
    Kernel("_fused_moving_avg_obs_fq_helper", (READ,) * 3, lambda a: a.per_row_fake_quant),
    # A value is checked.
    Kernel(
        "normal.float_Tensor normal.float_Tensor_out normal.Tensor_Tensor normal.Tensor_Tensor_out",
        (READ,),
        lambda a: not _on_host(a.std) and a.std.numel(),
        until=(2, 13),
    ),
    Kernel(
        "searchsorted.Tensor searchsorted.Tensor_out searchsorted.Scalar searchsorted.Scalar_out",
        (READ, READ),
        lambda a: a.sorter is not None and a.sorter.numel(),
    ),
    Kernel("segment_reduce", (READ, READ), lambda a: a.offsets is None and not a.unsafe),
    Kernel(
        "fake_quantize_per_channel_affine_cachemask",
        (READ, READ),
        lambda a: not a.zero_point.is_floating_point(),
    ),
    Kernel(
        """linalg_inv_ex linalg_inv_ex.inverse linalg_cholesky_ex linalg_cholesky_ex.L
        _linalg_solve_ex _linalg_solve_ex.result linalg_lu_factor_ex linalg_lu_factor_ex.out
        linalg_ldl_factor_ex linalg_ldl_factor_ex.out""",
        (READ,),
        lambda a: a.check_errors,
    ),
    Kernel("cholesky_inverse cholesky_inverse.out linalg_lstsq.out", (READ,)),
    Kernel("cholesky cholesky.out", (READ,), lambda a: a.self.numel(), until=(2, 13)),
    # An argument on the host is uploaded.
    *(
        Kernel(
            "where.self where.self_out",
            (_upload_of(name),),
            lambda a, name=name: _on_host(getattr(a, name)),  # type: ignore[misc]
        )
        for name in ("condition", "self", "other")
    ),
    Kernel("bernoulli_.Tensor", (_upload_of("p"),), lambda a: _on_host(a.p) and a.self.numel()),
    # The kernel makes something on the host.
    Kernel("median nanmedian", (Step("upload"),), lambda a: not a.self.numel()),
    Kernel("_ctc_loss _ctc_loss_backward", (_UPLOAD_LENGTHS,) * 3),
    Kernel(
        "_ctc_loss.Tensor _ctc_loss_backward.Tensor",
        (_copy("download", lambda a: len(a.input_lengths)),) * 2,
        lambda a: not _on_host(a.input_lengths),
    ),
    Kernel("_ctc_loss.Tensor _ctc_loss_backward.Tensor", (_UPLOAD_LENGTHS,) * 3),
    # One matrix has its norm choose a series. The longest, as for a batch, stands for them all.
    Kernel(
        "linalg_matrix_exp",
        (_DOWNLOAD_A_VALUE, *(_copy("upload", lambda a: 1),) * 2),
        lambda a: _matrices(a) == 1,
    ),
    Kernel(
        "linalg_matrix_exp",
        (_copy("upload", lambda a: 25, torch.float), UNIQUE, _copy("download", lambda a: 2)),
        _matrices,
    ),
    # Tables of addresses, as under FSDP2. Their sizes here are rough.
    Kernel(
        "_chunk_cat _chunk_cat.out",
        (_copy("queued upload", lambda a: 7 * len(a.tensors)),),
        lambda a: all(each.is_contiguous() for each in a.tensors),
    ),
    Kernel(
        "split_with_sizes_copy.out",
        (_copy("queued upload", lambda a: 5 * len(a.out)),),
        lambda a: all(x.is_contiguous() and x.dtype == a.self.dtype for x in (a.self, *a.out)),
    ),
)


def kernels_of(version: str = torch.__version__) -> Iterator[Kernel]:
    major, minor = map(int, version.split(".")[:2])
    return (each for each in KERNELS if each.since <= (major, minor) <= each.until)
