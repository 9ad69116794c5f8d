"""Scoring a model on a dataset."""
