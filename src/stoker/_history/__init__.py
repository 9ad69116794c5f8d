"""The log, its storage, and what is read from it. Nothing here imports torch."""
