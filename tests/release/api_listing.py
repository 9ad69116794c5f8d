"""The public API as text, from which the reference page is made.

After adding to the API, run `python tests/release/api_listing.py` to write it again.
"""

import functools
import importlib
import inspect
from pathlib import Path

from stoker._log.history import StoredRun
from stoker._watch.run import WatchedRun

MODULES = ["", ".evaluation", ".extensions", ".doctor", ".media", ".records", ".trends"]
MADE_BY_STOKER = ("Log", "NonFiniteError", "Patient", "Report")  # their constructors are private
GIVEN_BY = {StoredRun: "open_run", WatchedRun: "watch"}
REFERENCE = Path(__file__).parents[2] / "docs" / "api.md"
_INTRODUCTION = """# API reference

Only the names on this page are public, and the [two callbacks](watch.md#lightning-and-hugging-face)
in `stoker.integrations`. A class that is shown without parentheses takes no arguments, or is made
only by Stoker. A pickle of a Stoker object may not load in another version; a run folder and a
`state_dict` do. The page is made from the docstrings, by `python tests/release/api_listing.py`.
"""


def signature(thing):
    if getattr(thing, "__name__", None) in MADE_BY_STOKER:
        return ""
    if inspect.isclass(thing) and not inspect.isfunction(thing.__init__):
        return ""
    if not callable(thing):
        return ""
    parameters = inspect.signature(thing).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    return str(inspect.Signature(bare))


def members(cls, public):
    """What `cls` offers that none of its public bases does."""
    bases = [base for base in cls.__mro__[1:] if base in public]
    own = [base for base in cls.__mro__ if base.__module__.startswith("stoker")]
    names = {name for base in own for name in vars(base) if not name.startswith("_")}
    for name in sorted(names):
        if not any(hasattr(base, name) for base in bases):
            yield name, getattr(cls, name)


def walk():
    """`(module, name, thing, members)`; a name that two modules export has members once."""
    modules = [importlib.import_module(f"stoker{name}") for name in MODULES]
    named = [(m.__name__, name, getattr(m, name)) for m in modules for name in sorted(m.__all__)]
    named += [("stoker", f"{maker}(...)", kind) for kind, maker in GIVEN_BY.items()]
    public, seen = [thing for *_, thing in named], set()
    for module, name, thing in sorted(named, key=lambda entry: MODULES.index(entry[0][6:])):
        first = inspect.isclass(thing) and thing not in seen
        yield module, name, thing, list(members(thing, public)) if first else []
        seen.add(thing)


def _markdown(docstring):
    """Google-style sections as lists, and examples as code that is not run."""
    blocks = []
    for block in inspect.cleandoc(docstring).split("\n\n"):
        title, _, body = block.partition("\n")
        if title in ("Args:", "Attributes:", "Raises:"):
            items = inspect.cleandoc("\n" + body).replace("\n    ", " ").splitlines()
            listed = ["- `{}`:{}".format(*item.partition(":")[::2]) for item in items]
            block = "\n".join([title, "", *listed])
        elif title == "Example:":
            block = body
        blocks.append(block)
    return "\n\n".join(blocks)


def reference_text():
    parts, current, homes = [_INTRODUCTION.strip()], None, {}
    for module, name, thing, inside in walk():
        if module != current:
            parts.append(f"## `{module}`")
            current = module
        if homes.setdefault(thing, module) != module:
            parts.append(f"### `{name}`\n\nThe same as `{homes[thing]}.{name}`.")
            continue
        maker = GIVEN_BY.get(thing)
        call = f"What `{maker}` gives." if maker else f"`{name}{signature(thing)}`"
        parts += [f"### `{name}`", call, _markdown(thing.__doc__ or "")]
        described = [
            (f"{member}{signature(value)}", inspect.getdoc(value) or "")
            for member, value in inside
            if callable(value) or isinstance(value, property | functools.cached_property)
        ]
        rows = [(call, " ".join(doc.split("\n\n")[0].split())) for call, doc in described]
        parts.append("\n".join(f"- `{call}`{': ' * bool(doc)}{doc}" for call, doc in rows))
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    REFERENCE.write_text(reference_text())
