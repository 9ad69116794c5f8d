"""Recovering from a blow-up: seeing it, choosing a remedy, and going back."""
