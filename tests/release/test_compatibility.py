"""What a script or a shell could use in a released version must still be there."""

import functools
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import releases
import typer.core
from release.breaking import RETURNED, breaking_changes, public_api

import stoker

SOURCE = Path(stoker.__file__).parents[1]
each_release = pytest.mark.parametrize("version", releases.COMMITS)
api_of = functools.cache(public_api)


@each_release
def test_the_api_has_no_breaking_change(version):
    assert breaking_changes(api_of(releases.source_of(version)), api_of(SOURCE)) == []


@each_release
def test_each_released_name_can_be_imported(version):
    """Griffe reads the imports for type checkers, but the lazy ones are those that run."""
    for path in api_of(releases.source_of(version)).members.keys() - {f"stoker.{RETURNED}"}:
        home, _, name = path.rpartition(".")
        module = importlib.import_module(home)
        assert name in module.__all__, path
        assert getattr(module, name).__name__ == name


def test_the_check_sees_every_export_and_the_instance_attributes():
    api = api_of(SOURCE).members
    for module in (stoker, stoker.doctor, stoker.evaluation, stoker.extensions, stoker.records):
        assert {f"{module.__name__}.{name}" for name in module.__all__} <= api.keys()
    for name, members in {
        "Log": {"current_row", "series"},
        "MainLoop": {"log", "algorithm", "profile"},
        "GradientDescent": {"optimizer"},
        "doctor.Patient": {"model", "algorithm", "steps"},
        "doctor.Report": {"findings"},
        RETURNED: {"run_dir", "status", "series"},
    }.items():
        assert members <= api[f"stoker.{name}"].members.keys()


def command_line(source):
    """Each command, flag, choice and default that `--help` shows."""
    # Without Rich, the help is plain text, whatever the terminal.
    environment = releases.environment_for(source) | {"TYPER_USE_RICH": "0", "COLUMNS": "80"}

    def help_of(*command):
        call = [sys.executable, "-m", "stoker", *command, "--help"]
        return subprocess.check_output(call, env=environment, text=True)

    top = help_of()
    commands = re.findall(r"^  (\w+)  ", top.partition("Commands:")[2], re.MULTILINE)
    found = set()
    for command, text in {"": top, **{name: help_of(name) for name in commands}}.items():
        for entry in re.split(r"\n  (?=-)", text.partition("Options:")[2])[1:]:
            flags = re.findall(r"(?<![\w-])--?[\w-]+", entry.partition("  ")[0])
            choices = "|".join(re.findall(r"[<\[](\w+(?:\|\w+)+)", entry)).split("|")
            defaults = re.findall(r"default: [^];]+", " ".join(entry.split()))
            found |= {(command, flag, fact) for flag in flags for fact in ("", *choices, *defaults)}
    return found


@pytest.mark.skipif(
    "TYPER_USE_RICH" not in inspect.getsource(typer.core), reason="this Typer has no plain help"
)
@each_release
def test_the_command_line_keeps_its_commands_and_flags(version):
    released = command_line(releases.source_of(version))
    samples = {
        ("export", "-o", ""),
        ("export", "--format", "csv"),
        ("view", "--port", "default: 7865"),
    }
    assert samples <= released, "The help has another layout, and was not understood."
    assert released - command_line(SOURCE) == set()


# A package of the same build as Stoker, so that these tests outlive its private layout.
TOY = {
    "__init__.py": """
import typing
__all__ = sorted(_HOME_OF)
if typing.TYPE_CHECKING:
    from stoker._inner import Loop as Loop
    from stoker._inner import fit as fit
    from stoker._inner import open_run as open_run
""",
    "extras.py": """
from stoker._inner import LoopError, Quick
__all__ = ["LoopError", "Quick"]
""",
    "_inner.py": """
class _Base:
    def keys(self, prefix=""): ...

class Loop(_Base):
    def __init__(self, data, *, shard="auto", **triggers):
        self.log = []
        self.first, self.second = 1, 2
        self._clock = 0
    @property
    def status(self): ...

class Quick(Loop):
    pass

class LoopError(ValueError): ...

class Stored(_Base):
    def last(self, key): ...

def open_run(path) -> Stored: ...
def fit(algorithm, train, epochs=1): ...
def helper(): ...
""",
}


def changes_after(edits, folder):
    def api(name, edits):
        (folder / name / "stoker").mkdir(parents=True)
        for file, text in TOY.items():
            for old, new in edits.items():
                file, text = file.replace(old, new), text.replace(old, new)
            (folder / name / "stoker" / file).write_text(text)
        return public_api(folder / name)

    assert all(old in "".join(TOY.values()) for old in edits)
    return breaking_changes(api("old", {}), api("new", edits))


@pytest.mark.parametrize(
    ("edits", "complaint"),
    [
        ({"    from stoker._inner import fit as fit\n": ""}, "stoker.fit: .* removed"),
        ({', "Quick"]': "]"}, "stoker.extras.Quick: .* removed"),
        ({"self.log": "self._log"}, "stoker.Loop.log: .* removed"),
        ({"self.second": "self._second"}, "stoker.Loop.second: .* removed"),
        ({"train,": "data,"}, "stoker.fit: Parameter was removed .*train"),
        ({"epochs=1": "epochs=2"}, "stoker.fit: Parameter default .*epochs"),
        ({"epochs=1": "*, epochs=1"}, "stoker.fit: Parameter kind"),
        ({"algorithm, train": "train, algorithm"}, "stoker.fit: .* moved"),
        ({'shard="auto"': "shard"}, "stoker.Loop.__init__: .* required"),
        ({"Loop(_Base)": "Loop"}, "stoker.Loop.keys: .* removed"),
        (
            {"    pass": "    def keys(self): ..."},
            "stoker.extras.Quick.keys: Parameter was removed",
        ),
        ({"def last": "def latest"}, r"stoker.open_run\(...\).last: .* removed"),
        ({"    @property\n": ""}, "stoker.Loop.status: .* kind"),
        ({"(ValueError)": "(Exception)"}, "LoopError.<base ValueError>: .* removed"),
        ({"Quick(Loop)": "Quick(_Base)"}, "Quick.<base Loop>: .* removed"),
    ],
)
def test_the_check_catches(edits, complaint, tmp_path):
    assert re.search(complaint, "\n".join(changes_after(edits, tmp_path)))


@pytest.mark.parametrize(
    "edits",
    [
        {"_inner": "_moved"},
        {"_Base": "_Other", "Stored": "Reader", "_clock": "_time", "helper": "aid"},
        {"Stored(_Base):": 'Stored:\n    def keys(self, prefix=""): ...'},
        {"self.log = []": "self.log = make_log()"},
        {"self.log = []": "", "def status": "def log(self): ...\n    @property\n    def status"},
        {"    @property\n    def status(self): ...": "        self.status = {}"},
        {"epochs=1": "epochs=1, *, steps=None", "**triggers": "**options"},
    ],
    ids=[
        "a moved private module",
        "other private names",
        "a private base dropped",
        "another expression",
        "an attribute turned property",
        "a property turned attribute",
        "a new keyword",
    ],
)
def test_the_check_allows(edits, tmp_path):
    assert changes_after(edits, tmp_path) == []
