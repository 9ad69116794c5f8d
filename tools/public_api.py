"""A Griffe extension that shows mkdocstrings the package as its users see it.

Stoker defines its public names in private modules, and its classes inherit from private ones. This
moves each public object to the module that exports it, and hides what users cannot import.
"""

import copy
import dataclasses
import logging
from logging.handlers import BufferingHandler

import griffe

# Users get these from a call, and cannot import them.
RETURNED = {"HardestExamples", "RangeTest", "Series", "StoredRun", "WatchedRun"}
PRIVATE_CONSTRUCTORS = {"Log", "NonFiniteError", "Patient", "Report", *RETURNED}


class PublicApi(griffe.Extension):
    def on_package(self, *, pkg, **_):
        homes = find_homes(pkg)
        classes = [thing for thing in homes if thing.is_class]
        # Everything is read from the source's own structure, before that is changed.
        for thing in homes:
            for part in parts_of(thing):
                rewrite_annotations(part, homes)
        layouts = [(cls, public_bases(cls, homes), public_members(cls, homes)) for cls in classes]
        methods = [member for *_, members in layouts for member in members.values()]
        faults = parse_docstrings([*homes, *methods])

        for cls, bases, members in layouts:
            cls.bases, cls.members = bases, members
            for position, member in enumerate(members.values(), start=1):
                member.parent, member.lineno = cls, position  # They are listed by line number.
        for thing, module in homes.items():
            module.members[thing.name], thing.parent = thing, module
        if faults:
            # Griffe only logs them, and Zensical's strict mode does not read that log.
            raise ValueError("\n".join(["Fix these docstrings:", *faults]))


def find_homes(pkg):
    """Each public object, with its module. If `stoker` exports it too, the submodule wins."""
    # `stoker.__all__` is computed, but its names are also imported for type checkers.
    exports = [(pkg, name) for name, path in pkg.imports.items() if path.startswith("stoker.")]
    homes = {}
    for module in submodules(pkg):
        homes |= {module.members[name]: pkg for name in RETURNED if defines(module, name)}
        if "._" not in module.path:
            exports += [(module, name) for name in module.exports or ()]
    return homes | {definition(module[name]): module for module, name in exports}


def submodules(module):
    for member in module.members.values():
        if not member.is_alias and member.is_module:
            yield member
            yield from submodules(member)


def defines(module, name):
    return name in module.members and not module.members[name].is_alias


def definition(thing):
    return thing.final_target if thing.is_alias else thing


def parts_of(thing):
    if not thing.is_class:
        return [thing]
    return [member for owner in (thing, *thing.mro()) for member in owner.members.values()]


def public_bases(cls, homes):
    """The bases of `cls`, with each private one replaced by its own bases."""
    bases = {}
    for base in cls.bases:
        found = look_up(base, cls)
        if found is None or found in homes:
            bases[str(base)] = public_form(base, cls, homes)
        elif found.is_class:
            bases |= {str(each): each for each in public_bases(found, homes)}
    implied = {each.name for base in cls.mro() if base in homes for each in base.mro()}
    return [base for name, base in bases.items() if name not in {*implied, "ABC", "abc.ABC"}]


def public_members(cls, homes):
    """The documented members of `cls` itself, and those that only a private base would show."""
    ancestors = cls.mro()
    inherited = {name for base in ancestors if base in homes for name in base.all_members}
    members = {}
    for owner in (cls, *ancestors):
        for name, member in owner.members.items():
            if name == "__init__":
                shown = cls.name not in PRIVATE_CONSTRUCTORS
            else:
                public = name == "__call__" or not name.startswith("_")
                shown = public and member.docstring and (owner is cls or name not in inherited)
            if shown:
                members.setdefault(name, copy.copy(member))
    return members


def rewrite_annotations(thing, homes):
    if thing.is_function:
        thing.returns = public_form(thing.returns, thing, homes)
        for parameter in thing.parameters:
            parameter.annotation = public_form(parameter.annotation, thing, homes)
            if parameter.kind.value.startswith("variadic"):
                parameter.default = None  # Griffe gives `**options` the default `{}`.
    elif thing.is_attribute:
        thing.annotation = public_form(thing.annotation, thing, homes)


def look_up(expression, scope):
    """The object of Stoker's that `expression` names, if there is one."""
    if isinstance(expression, griffe.ExprName) and expression.canonical_path.startswith("stoker."):
        return definition(scope.modules_collection[expression.canonical_path])
    return None


def public_form(expression, scope, homes):
    """`expression`, with type aliases spelled out and with links to public paths only."""
    if isinstance(expression, list):
        return [public_form(each, scope, homes) for each in expression]
    if not isinstance(expression, griffe.Expr):
        return expression
    if not isinstance(expression, griffe.ExprName):
        names = [field.name for field in dataclasses.fields(expression) if field.init]
        fields = {name: public_form(getattr(expression, name), scope, homes) for name in names}
        return dataclasses.replace(expression, **fields)
    if expression.parent in homes.values() and expression.name in RETURNED:
        return expression  # A member that several classes inherit comes here again.
    found = look_up(expression, scope)
    if found is None:
        return expression
    if found in homes:
        return griffe.ExprName(found.name, homes[found])
    if found.is_attribute and not isinstance(found.value, griffe.ExprCall):  # It is no TypeVar.
        return public_form(found.value, scope, homes)
    return "Log | StoredRun" if found.name == "History" else found.name


def parse_docstrings(things):
    """Parse each docstring, and return Griffe's warnings."""
    log = BufferingHandler(capacity=10_000)
    log.setLevel(logging.WARNING)
    logging.root.addHandler(log)
    try:
        for thing in things:
            if thing.docstring:
                _ = thing.docstring.parsed
    finally:
        logging.root.removeHandler(log)
    return [record.getMessage() for record in log.buffer]
