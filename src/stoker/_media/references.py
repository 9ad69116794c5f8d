"""Turning a history's references back into values."""

import json
from collections.abc import Callable

from stoker._errors import RunFolderError
from stoker._media.audio import Audio
from stoker._media.base import Media, describe, restore
from stoker._media.histogram import Histogram
from stoker._media.image import Image
from stoker._media.tables import Matrix, Table

_KINDS = {kind.__name__.lower(): kind for kind in (Audio, Histogram, Image, Matrix, Table)}


def from_reference(text: str, read: Callable[[str], bytes]) -> Media:
    """`read` gets the file's name, when the value is first used."""
    try:
        facts = json.loads(text)
        describe(facts)  # It reads the facts that each kind must have.
        if not isinstance(facts["caption"], str):
            raise TypeError("the caption is not text")
        return restore(_KINDS[facts["$media"]], facts, read)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise RunFolderError(
            f"The history holds a media value that this Stoker does not write ({error!r}). It is "
            "damaged, or from a newer version: restore it from a copy, or upgrade."
        ) from error
