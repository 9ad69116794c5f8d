"""The findings for a script that fails, or that never updates its model."""

from dataclasses import dataclass

from stoker._run.findings import Finding
from stoker._script.lines import site_of_error
from stoker._watch.sites import Site, with_site
from stoker.doctor._catalog import UNCHECKED
from stoker.doctor._patient import finding

_LONGEST_ERROR = 600


@dataclass
class Seen:
    """What the script has called, and where.

    Attributes:
        has_scaler: a `GradScaler` was asked to step since the last update.
        idle_backwards: the backward passes since the last update.
    """

    has_optimizer: bool = False
    has_scaler: bool = False
    backward_count: int = 0
    idle_backwards: int = 0
    optimizer: Site | None = None
    loader: Site | None = None
    loss: Site | None = None
    backward: Site | None = None


def failure(error: BaseException | None) -> Finding | None:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return None
    if isinstance(error, SystemExit):
        how = f"the status {error.code}" if isinstance(error.code, int) else repr(str(error.code))
        message, fix = f"The script exited with {how}.", "Its own output may say why."
    else:
        text = f"{type(error).__name__}: {error}".strip().rstrip(".:")
        # A loader puts its worker's whole traceback in front of the cause.
        text = text if len(text) <= _LONGEST_ERROR else f"{text[:200]} ... {text[-400:]}"
        message, fix = f"The script raised {text}.", "Its traceback is on standard error."
    return finding("script-failed", with_site(message, site_of_error(error)), fix, "error")


def own_failure(error: Exception) -> Finding:
    message = f"The doctor could not follow the script: {type(error).__name__}: {error}"
    return finding(UNCHECKED, message, "Put `stoker.watch` around the loop instead.")


def idleness(seen: Seen, exit_site: Site | None) -> Finding:
    passes = f"{seen.idle_backwards} backward pass{'es' * (seen.idle_backwards != 1)}"
    if seen.backward_count and seen.has_scaler:
        message = f"The `GradScaler` skipped the update after each of {passes}."
        fix = "The gradients are NaN or infinite. Try float32 or bfloat16, and check the inputs."
        return finding("nonfinite-backward", with_site(message, seen.backward), fix, "error")
    if seen.backward_count:
        lack = "no optimizer stepped" if seen.has_optimizer else "it built no optimizer"
        return finding(
            "no-optimizer-step",
            with_site(f"The script made {passes}, but {lack}.", seen.backward),
            "Call the `step()` of a `torch.optim` optimizer after `backward()`. The doctor cannot "
            "examine a loop that changes its weights by hand.",
        )
    if seen.loss:
        return finding(
            "no-backward",
            with_site("The script computes a loss, but never calls `backward`.", seen.loss),
            "Call `loss.backward()` and then `optimizer.step()`, with the parentheses.",
            "error",
        )
    built = "built an optimizer, but " if seen.has_optimizer else "built no optimizer, and "
    ended = "exited" if exit_site else "ended"
    return finding(
        "no-training",
        with_site(
            f"The script {built}{ended} before any backward pass, so nothing was examined.",
            exit_site or seen.optimizer,
        ),
        "Pass the script's training arguments after its name. It must train in its own process "
        "and main thread: what `mp.spawn` or another program runs is not seen.",
    )
