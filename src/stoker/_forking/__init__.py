"""Forks and replays: both repeat a stored run up to a step."""
