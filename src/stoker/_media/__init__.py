"""The values of the log that are neither numbers nor text, and their stored forms."""
