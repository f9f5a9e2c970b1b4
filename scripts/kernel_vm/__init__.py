"""Runs a program under one of Debian's kernels, in QEMU."""
