"""The rows of a heat map: what each layer is, and whose units are dead."""

import re
from collections.abc import Sequence

from stoker._run.reader import RunReader

Cells = list[list[float | None]]

_ACTIVATION = re.compile("LU|Tanh|Hardtanh|Sigmoid|Hardsigmoid|Softsign|Mish|Hardswish")


def describe_rows(
    reader: RunReader, statistic: str, layers: Sequence[str], cells: Cells
) -> tuple[list[str], Cells]:
    """Each row's type of module, or "" if the run did not record it, and the cells to draw.

    A `Linear` never puts out zero, however dead its units are. They die in the activation function
    after it, and the doctor names the `Linear`. So that row shows the activation's share too.
    """
    known = reader.entry("modules", {})
    types = [known.get(name) or known.get(name.rpartition(".")[0], "") for name in layers]
    if statistic != "activations/dead":
        return types, cells
    shapes = reader.entry("settings", {}).get("model", {})
    owners = {name[: dot.start()] for name in shapes for dot in re.finditer(r"\.", name)}
    accused = {finding.where for finding in reader.findings() if finding.code == "dead-units"}
    cells, waiting = list(cells), None
    for row, name in enumerate(layers):  # They are in the order in which they ran.
        if name in accused or len(shapes.get(f"{name}.weight") or ()) > 1:
            waiting = row
            if name in accused:  # After a plain function such as `F.relu`, nothing was measured.
                cells[row] = [None] * len(cells[row])
        elif waiting is not None and (
            _ACTIVATION.search(types[row]) if known else name not in owners
        ):
            cells[waiting] = cells[row]
            types[waiting] = f"{types[waiting]} → {types[row] or name}".strip()
            waiting = None
    return types, cells
