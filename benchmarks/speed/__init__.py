"""Stoker beside a hand-written loop and its peers: python -m benchmarks.speed"""
