"""Compatibility patches for ROCm, built into an overlay. The installed packages never change."""
