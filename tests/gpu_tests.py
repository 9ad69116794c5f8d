"""`pytest --device cuda`: only the tests marked gpu, in whatever environment has torch."""

import pytest


class GpuTestsOnly:
    def pytest_configure(self, config):
        config.addinivalue_line("markers", "timeout")  # Its plug-in may be missing.

    def pytest_ignore_collect(self, collection_path):
        """The other tests are not even imported."""
        path = collection_path
        files = path.rglob("test_*.py") if path.is_dir() else [path]
        return None if any(b"mark.gpu" in file.read_bytes() for file in files) else True

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[x for x in items if not x.get_closest_marker("gpu")])
        items[:] = [item for item in items if item.get_closest_marker("gpu")]

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        report = yield
        if report.failed and (name := _missing_package(report.call.excinfo.value.__cause__)):
            report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"needs {name}")
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        try:
            return (yield)
        except ModuleNotFoundError as error:
            if name := _missing_package(error):
                pytest.skip(f"needs {name}")
            raise


def _missing_package(error):
    is_missing = isinstance(error, ModuleNotFoundError) and "." not in (error.name or ".")
    return error.name if is_missing else None
