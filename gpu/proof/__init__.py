"""Proof of GPU: the throughput and VRAM challenges."""
