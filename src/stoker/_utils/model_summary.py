"""Building a model and listing its parameters."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from stoker._errors import InvalidTypeError
from stoker._text import printable
from stoker._utils.devices import choose_device

Model = TypeVar("Model", bound=nn.Module)


def model_str(module: nn.Module) -> str:
    """Return a table of the parameters of `module`, with their names, shapes and counts.

    The table ends with the total and the trainable share. Tied weights count once. A lazy module's
    parameters count only after its first forward pass.
    """
    if not isinstance(module, nn.Module):
        raise InvalidTypeError(f"model_str needs an nn.Module, not a {type(module).__name__}.")
    rows = [("Parameter", "Shape", "Count", "")]
    first_names: dict[int, str] = {}
    total = trainable = lazy = 0
    for name, parameter in module.named_parameters(remove_duplicate=False):
        is_lazy = nn.parameter.is_lazy(parameter)
        shape = "?" if is_lazy else " x ".join(map(str, parameter.shape)) or "scalar"
        if (first := first_names.setdefault(id(parameter), name)) != name:
            count, note = "-", f"tied to {printable(first)}"
        elif is_lazy:
            count, note = "?", "lazy"
            lazy += 1
        else:
            count, note = f"{parameter.numel():,}", "" if parameter.requires_grad else "frozen"
            total += parameter.numel()
            if parameter.requires_grad:
                trainable += parameter.numel()
        rows.append((printable(name), shape, count, note))
    totals = [
        ("Total", "", f"{total:,}", f"without {lazy} lazy" if lazy else ""),
        ("Trainable", "", f"{trainable:,}", _percentage(trainable, total)),
    ]
    widths = [max(len(row[column]) for row in rows + totals) for column in range(3)]
    head, *body, total_line, trainable_line = (
        f"{name:{widths[0]}}  {shape:{widths[1]}}  {count:>{widths[2]}}  {note}".rstrip()
        for name, shape, count, note in rows + totals
    )
    rule = "-" * len(head)
    return "\n".join([head, rule, *body, rule, total_line, trainable_line])


def _percentage(part: int, total: int) -> str:
    if not total:
        return ""
    text = f"{part / total:.1%}"
    return {"0.0%": "<0.1%", "100.0%": ">99.9%"}.get(text, text) if 0 < part < total else text


def create_model(model_class: Callable[..., Model], name: str, **kwargs: Any) -> Model:
    """Build a model, move it to the best available device, and log its `model_str` table.

    The table goes to the `logging` logger `"stoker"`, at level INFO.

    Args:
        model_class: A module class, or a function that builds a module.
        name: The heading of the table.
        **kwargs: The arguments for `model_class`.
    """
    if isinstance(model_class, nn.Module) or not callable(model_class):
        raise InvalidTypeError(
            "create_model needs a model's class, or a function that builds one, "
            f"not an instance of {type(model_class).__name__}."
        )
    model = model_class(**kwargs)
    if not isinstance(model, nn.Module):
        raise InvalidTypeError(f"model_class gave a {type(model).__name__}, not an nn.Module.")
    device = choose_device("auto")
    model.to(device)
    logging.getLogger("stoker").info("%s on %s\n%s", printable(name), device, model_str(model))
    return model
