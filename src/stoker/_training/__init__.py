"""Algorithms, the data stream, extension bases, checkpoints and the main loop."""
