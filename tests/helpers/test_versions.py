import pytest
import torch

from stoker import StokerError, pytorch_support


def test_the_installed_version_supports_itself():
    assert pytorch_support(torch.__version__) is True


@pytest.mark.parametrize(
    "installed", ["2.13.0", "2.13.0+cpu", "2.13.0a0+git12ab", "2.13.0.dev20260101+cu130", "2.13"]
)
def test_release_numbers_are_compared(monkeypatch, installed):
    monkeypatch.setattr(torch, "__version__", installed)
    for older in ("2.9", "2", "1.20.5", "2.10", "2.13", "2.13.0", "2.13.0rc1", "v2.13.0+cu126"):
        assert pytorch_support(older) is True
    for newer in ("2.13.1", "2.14", "2.20", "2.100", "3", "10.0"):
        with pytest.raises(RuntimeError) as caught:
            pytorch_support(newer, "Flex attention")
        assert isinstance(caught.value, StokerError)
        assert all(part in str(caught.value) for part in ("Flex attention", newer, installed))


def test_bad_versions():
    with pytest.raises(TypeError, match="as text"):
        pytorch_support(2.10)
    for text in ("", "latest", ">=2.1", "2.x"):
        with pytest.raises(ValueError, match="not a version"):
            pytorch_support(text)
