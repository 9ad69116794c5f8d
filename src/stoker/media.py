"""Images, audio, histograms, matrices and tables, as values of the log. This imports no torch."""

from stoker._media.audio import Audio
from stoker._media.histogram import Histogram
from stoker._media.image import Image
from stoker._media.tables import Matrix, Table

__all__ = ["Audio", "Histogram", "Image", "Matrix", "Table"]
