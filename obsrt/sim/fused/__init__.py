"""Ops that CUDA fuses into one kernel, and that would hold far more or less memory taken apart."""

from obsrt.sim.fused import attention, batch_norm, choice, kernel, rms_norm, transformer


def install() -> None:
    """Call it before the native library fills in the ops that have no kernel."""
    for module in (attention, batch_norm, rms_norm, transformer):
        kernel.register(module.KERNELS)
    attention.install()
    choice.install()
