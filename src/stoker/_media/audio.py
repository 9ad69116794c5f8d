"""A sound."""

import io
import wave
from typing import Any

import numpy as np

from stoker._errors import InvalidValueError, require_count
from stoker._media.arrays import finite_range, to_array
from stoker._media.base import Media

_MAX_SAMPLES, _MAX_RATE = 1 << 25, 768_000
_FULL_SCALE = 32768


class Audio(Media):
    """A mono or stereo sound. It is copied at once, and stored as 16-bit WAV.

    Its `data` is float32 from -1 to 1, of shape `(frames,)` or `(frames, 2)`.

    Args:
        data: Floats from -1 to 1, or int16. The channel dimension may be first, last or absent.
        sample_rate: Frames per second.
        caption: A text to show with it.
    """

    _suffix = ".wav"

    def __init__(self, data: Any, sample_rate: int, caption: str = "") -> None:
        if (rate := require_count("sample_rate", sample_rate)) > _MAX_RATE:
            raise InvalidValueError(f"sample_rate must be at most {_MAX_RATE:,}, not {rate:,}.")
        array = to_array(data, "Audio", _MAX_SAMPLES, "Log a shorter clip.")
        if array.ndim not in (1, 2) or (array.ndim == 2 and min(array.shape) > 2):
            raise InvalidValueError(
                "Audio must be a row of samples, or one or two channels of them, but the shape is "
                f"{array.shape}. For a batch, log each clip under a key of its own."
            )
        if array.ndim == 2:
            if max(array.shape) == 2:
                raise InvalidValueError(
                    f"Audio of shape {array.shape} may have its channels first or last. Log a "
                    "longer clip."
                )
            array = array.T if array.shape[0] < array.shape[1] else array
            array = array[:, 0] if array.shape[1] == 1 else array
        low, high = finite_range(array, "Audio", "Find their cause, or replace them: nan_to_num.")
        if array.dtype != np.int16:
            if array.dtype.kind != "f" or max(-low, high) > 1.001:
                raise InvalidValueError(
                    f"Audio must be int16, or floats from -1 to 1, but this is {array.dtype.name} "
                    f"from {low:.4g} to {high:.4g}. Divide it by its full scale, or clip it."
                )
            array = np.rint(array * np.float32(_FULL_SCALE)).astype(np.float32)
        samples = array.astype(np.float32).clip(-_FULL_SCALE, _FULL_SCALE - 1) / _FULL_SCALE
        super().__init__(caption, {"shape": list(array.shape), "sample_rate": rate}, data=samples)

    @property
    def sample_rate(self) -> int:
        """Frames per second."""
        return self._facts["sample_rate"]

    def _encode(self) -> bytes:
        with wave.open(file := io.BytesIO(), "wb") as sound:
            sound.setparams((self.data.ndim, 2, self.sample_rate, len(self.data), "NONE", ""))
            sound.writeframes((self.data * _FULL_SCALE).astype(np.int16).tobytes())
        return file.getvalue()

    def _decode(self) -> dict[str, Any]:
        with wave.open(io.BytesIO(self.to_bytes())) as sound:
            samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16)
        return {"data": samples.astype(np.float32).reshape(self._facts["shape"]) / _FULL_SCALE}
