"""Kernels: `reference` in plain torch for any device, and `native` (built from `csrc`) for CPUs."""
