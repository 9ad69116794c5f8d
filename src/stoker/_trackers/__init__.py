"""Sending a run to an experiment tracker. This imports no torch."""
