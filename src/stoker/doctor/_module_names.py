"""The dotted names of modules and parameters, and how a finding shows them."""

from collections.abc import Iterable, Sequence


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def owner(name: str) -> str:
    return name.rpartition(".")[0]


def layer_of(weight: str) -> str:
    """The weight's module, or the weight itself if the model holds it directly."""
    return owner(weight) or weight


def is_within(name: str | None, module: str) -> bool:
    return name is not None and (not module or name == module or name.startswith(f"{module}."))


def common_place(names: Sequence[str], among: Iterable[str]) -> str:
    """The module that holds the first of the parameters `names`, and no parameter beside them."""
    others = set(among) - set(names)
    place = names[0]
    while (parent := owner(place)) and not any(is_within(other, parent) for other in others):
        place = parent
    return place


def listed(names: Sequence[str], most: int = 4) -> str:
    """`a`, `b` and `c`, or the first few and how many more."""
    shown = [f"`{name}`" for name in names[:most]]
    if len(names) > most:
        shown.append(f"{len(names) - most} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def described(name: str | None) -> str:
    return "the evaluator" if name is None else f"`{name}`" if name else "the model's `forward`"
