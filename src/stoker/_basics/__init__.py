"""Batches, devices, processes, random state and small helpers."""
