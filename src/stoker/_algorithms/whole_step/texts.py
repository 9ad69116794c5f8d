"""A batch's lists of texts, such as file names. A graph can ignore them if no code reads them."""

from typing import Any, NoReturn

from stoker._algorithms.whole_step.errors import UncapturableError
from stoker._utils import trees


def is_texts(node: Any) -> bool:
    """This is what torch's loader makes of a string in each example."""
    return type(node) in (list, tuple) and bool(node) and all(type(x) is str for x in node)


def with_texts_hidden(node: Any) -> Any:
    if is_texts(node):
        return type(node)(HiddenText() for _ in node)
    children = trees.children_of(node)
    return node if children is None else trees.rebuild(node, list(map(with_texts_hidden, children)))


class HiddenText:
    """Stands for a text while a pass is traced. It passes for a string, but any use is refused."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return str

    def refuse(self, *_: Any) -> NoReturn:
        raise UncapturableError("it uses the texts of its batch, which a graph would freeze")

    def __getattr__(self, name: str) -> Any:
        if hasattr(str, name):
            self.refuse()
        raise AttributeError(name)

    __eq__ = __ne__ = __lt__ = __gt__ = __le__ = __ge__ = __hash__ = refuse
    __bool__ = __len__ = __getitem__ = __contains__ = __int__ = __float__ = refuse
    __repr__ = __str__ = __format__ = __add__ = __radd__ = refuse
