"""Why a step is not compiled."""


class UncapturableError(Exception):
    """The message continues from "fell back to eager steps, because"."""
