import functools
import importlib
import inspect
import re
from pathlib import Path

import griffe
import pytest

import stoker

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src" / "stoker"


def exported():
    """`{path: object}` for each name in a public module's `__all__`, as Python imports it."""
    files = [file.relative_to(PACKAGE.parent).with_suffix("") for file in PACKAGE.rglob("*.py")]
    names = [".".join(file.parts).removesuffix(".__init__") for file in files]
    modules = [importlib.import_module(name) for name in names if "._" not in name]
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        for name in getattr(module, "__all__", ())
    }


@pytest.fixture(scope="module")
def reference():
    """`{path: object}` for all that the `:::` lines of the reference show, read from the source."""
    extensions = griffe.load_extensions("dataclasses", str(ROOT / "tools" / "public_api.py"))
    package = griffe.load("stoker", search_paths=[PACKAGE.parent], extensions=extensions)
    shown = []
    for page in (ROOT / "docs" / "api").glob("*.md"):
        for path in re.findall(r"^::: stoker\.(\S+)", page.read_text(), re.MULTILINE):
            thing = package[path]
            shown += [thing[name] for name in thing.exports] if thing.is_module else [thing]
    return {thing.path: thing for thing in shown}


def test_the_reference_shows_each_public_object_once_under_a_public_path(reference):
    public = exported()
    shown = [public[path] for path in reference if path in public]
    assert [path for path, thing in public.items() if shown.count(thing) != 1] == []
    returned = ["HardestExamples", "RangeTest", "Series", "StoredRun", "WatchedRun"]
    assert sorted(reference.keys() - public.keys()) == [f"stoker.{name}" for name in returned]
    assert [path for path, thing in reference.items() if not thing.docstring] == []


def test_the_reference_shows_each_method_that_a_public_class_introduces(reference):
    public, missing = exported(), []
    kinds = property | functools.cached_property | classmethod | staticmethod
    for path, cls in public.items():
        if not inspect.isclass(cls) or path not in reference or ".integrations." in path:
            continue  # The callbacks' methods are those of their libraries' interfaces.
        private = [base for base in cls.__mro__[1:] if base.__module__.startswith("stoker.")]
        private = [base for base in private if base not in public.values()]
        others = [base for base in cls.__mro__[1:] if base not in private]
        for owner in (cls, *private):
            for name, member in vars(owner).items():
                is_method = inspect.isfunction(member) or isinstance(member, kinds)
                is_new = not name.startswith("_") and not any(hasattr(b, name) for b in others)
                described = f"\n    {name}:" in reference[path].docstring.value  # in Attributes
                if is_method and is_new and not described and name not in reference[path].members:
                    missing.append(f"{path}.{name}")
    assert not missing, f"Give these a docstring, or make them private: {' '.join(missing)}"


def test_the_reference_shows_the_real_parameters_but_no_private_constructor(reference):
    public = exported()
    for path, shown in reference.items():
        thing = public.get(path)
        call = thing.__init__ if inspect.isclass(thing) else thing
        is_made_by_stoker = shown.name in ("Log", "NonFiniteError", "Patient", "Report")
        hidden = is_made_by_stoker or not inspect.isfunction(call)
        expected = [] if hidden else list(inspect.signature(call).parameters)
        assert [parameter.name for parameter in shown.parameters] == expected, path


def test_type_checkers_know_every_public_name():
    source = inspect.getsource(stoker)
    assert [name for name in stoker.__all__ if f"{name} as {name}" not in source] == []


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Trainer"):
        _ = stoker.Trainer
