"""Checking the version of PyTorch."""

import re

import torch

from stoker._errors import InvalidStateError, InvalidTypeError, InvalidValueError

_VERSION = re.compile(r"v?(\d+(?:\.\d+)*)(?:[-._]?(?:a|b|rc|dev|post)\d*)*(?:\+\S+)?")


def pytorch_support(required_version: str, info_str: str = "") -> bool:
    """Return `True` if the installed PyTorch is new enough, and otherwise raise an error.

    Only release numbers are compared, so a nightly or local build such as "2.13.0a0+git1234" counts
    as its release.

    Args:
        required_version: The oldest version that works, such as `"2.11"`.
        info_str: The name of the feature that needs it, for the error message.

    Raises:
        RuntimeError: The installed version is older.
    """
    if not isinstance(required_version, str):
        raise InvalidTypeError(
            f"Give the version as text, such as '2.10', not {required_version!r}: "
            "as a number, 2.10 is 2.1."
        )
    if not (required := _VERSION.fullmatch(required_version.strip())):
        raise InvalidValueError(
            f"{required_version!r} is not a version such as '2.11' or '2.11.1'."
        )
    installed = _VERSION.match(torch.__version__)
    if not installed or _release(installed) < _release(required):
        raise InvalidStateError(
            f"{info_str or 'This feature'} needs PyTorch {required_version} or newer, "
            f"but {torch.__version__} is installed. Upgrade PyTorch."
        )
    return True


def _release(version: re.Match[str]) -> list[int]:
    return [int(part) for part in re.sub(r"(\.0+)+$", "", version[1]).split(".")]
