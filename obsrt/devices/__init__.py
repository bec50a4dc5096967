"""Devices: their memory, and the simulated GPUs."""
