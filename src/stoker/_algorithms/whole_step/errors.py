"""Why a step is not compiled."""


class UncapturableError(Exception):
    """The message goes on from "fell back to eager steps, because"."""
