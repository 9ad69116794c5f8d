"""`Profiler`: recording steps with `torch.profiler`, and adding up their events."""
