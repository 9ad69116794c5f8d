"""Runs that blow up, each with a clean run to compare with."""
