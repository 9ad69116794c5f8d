"""What a step reports, and running means of it."""
