"""Whether the model's head and embeddings are set up as its config and its labels need."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from stoker._run.findings import Finding
from stoker.doctor._causes.conventions.models import LibraryModel, library_model
from stoker.doctor._checks.periodic import has_learnt
from stoker.doctor._module_names import is_within, join, owner
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import tensors_of

_MIN_LABELS, _SAMPLED_ROWS = 8, 1024
_SAME_ROWS = 1e-3  # Added rows are drawn about the mean of the others, with next to no spread.


def problem_type(patient: TracedPatient) -> Finding | None:
    """The model picks its loss by `num_labels` and the labels' type, and says nothing."""
    model = library_model(patient)
    if not model or "Classification" not in type(model.module).__name__:
        return None
    inside = {name for name, where in patient.trace.functions if is_within(where, model.name)}
    for one in patient.trace.comparisons:
        labels = one.target
        if labels.numel() < _MIN_LABELS:
            continue
        is_binary = ((labels == 0) | (labels == 1)).all()
        is_own = one.function in inside
        if is_own and one.function == "mse_loss" and (is_binary or not labels.is_floating_point()):
            message = (
                f"With `num_labels={model.setting('num_labels')}` the model does regression, by "
                f"squared error, but its labels are classes from {labels.min():g} to "
                f"{labels.max():g}. Its output is not a logit."
            )
            fix = (
                "Set `num_labels` to the number of classes (2 for a binary task), with integer "
                "labels. If you do want regression, set `problem_type='regression'` and use float "
                "labels."
            )
            is_meant = model.setting("problem_type") == "regression" and labels.is_floating_point()
            return finding("wrong-problem-type", message, fix, "note" if is_meant else "warning")
        if labels.ndim != 2 or not labels.is_floating_point() or not is_binary:
            continue
        most = int(labels.sum(1).max())
        if one.function == "cross_entropy" and most > 1:
            message = (
                f"An example has up to {most} labels, but the softmax in `cross_entropy` assumes "
                "one class per example."
            )
            fix = "Use `BCEWithLogitsLoss`, or set `problem_type='multi_label_classification'`."
            return finding("wrong-problem-type", message, fix)
        is_one_hot = labels.shape[1] > 1 and (labels.sum(1) == 1).all()
        if (
            is_own
            and "binary" in one.function
            and is_one_hot
            and model.setting("problem_type") is None
        ):
            message = "Each example has one label, but as floats they get a multi-label loss."
            return finding(
                "wrong-problem-type", message, "Pass the labels as integer class indices.", "note"
            )
    return None


def untied_weights(patient: TracedPatient) -> Finding | None:
    model = library_model(patient)
    if not model or not model.setting("tie_word_embeddings") or not model.output_layer:
        return None
    layers = model.module.get_input_embeddings(), model.output_layer
    source, head = (getattr(layer, "weight", None) for layer in layers)
    if source is None or head is None or source is head or source.shape != head.shape:
        return None
    if not (source.requires_grad or head.requires_grad):
        return None
    names = [patient.index.module_names.get(layer, "") for layer in layers]
    is_adapter = any(hasattr(layer, "modules_to_save") for layer in layers)
    return finding(
        "untied-weights",
        f"The config says `tie_word_embeddings=True`, but `{names[1]}` and `{names[0]}` have "
        "separate weights, which will drift apart. Loading, resizing or exporting the model ties "
        "them again, which discards one of the two.",
        "Call `model.tie_weights()` after replacing either, and before building the optimizer. If "
        "they should differ, set `config.tie_word_embeddings = False`.",
        "note" if is_adapter else "warning",
        where=names[1],
    )


def frozen_new_weights(patient: TracedPatient) -> Iterator[Finding]:
    model = library_model(patient)
    if not model or not any(p.requires_grad for p in model.module.parameters()):
        return
    if found := _frozen_head(patient, model) or _frozen_tokens(patient, model):
        yield found


def _frozen_head(patient: TracedPatient, model: LibraryModel) -> Finding | None:
    trace, index = patient.trace, patient.index
    if not trace.layers or model.output_layer or model.module.base_model is model.module:
        return None
    name = trace.layers[-1].name
    head = index.modules_by_name.get(name)
    body = index.module_names.get(model.module.base_model, join(model.name, "?"))
    if (
        not isinstance(head, nn.Linear)
        or is_within(name, body)
        or not is_within(owner(name), model.name)
    ):
        return None
    if any(p.requires_grad for p in head.parameters()):
        return None
    # The library starts a bias at zero, where no training would leave it.
    if head.bias is not None and head.bias.any():
        return None
    was_loaded = type(model.module).__name__ in (model.setting("architectures") or ())
    if head.bias is None and (was_loaded or has_learnt(trace, patient.batch)):
        return None
    return finding(
        "frozen-new-weights",
        f"The head `{name}` is frozen, but has never been trained: it still has its random "
        "initial weights. The layers before it have to fit this random head, and a saved adapter "
        "will not include it.",
        "Unfreeze it. With PEFT, give the config its `task_type`, or name the head in "
        "`modules_to_save`.",
        where=name,
    )


def _frozen_tokens(patient: TracedPatient, model: LibraryModel) -> Finding | None:
    """Rows that `resize_token_embeddings` added, which the batch uses and nothing trains."""
    if "embedding" not in patient.trace.used_parameters.values():
        return None
    try:
        layer = model.module.get_input_embeddings()
    except NotImplementedError:
        return None
    if not isinstance(layer, nn.Embedding) or layer.weight.requires_grad:
        return None
    given = tensors_of([call.arguments for call in patient.trace.module_calls[:1]])
    ids = next((x for x in given if x.ndim == 2 and not x.is_floating_point()), None)
    if ids is None:
        return None
    # Added tokens have the highest ids, and a pad needs no meaning.
    ids = ids.unique()[-_SAMPLED_ROWS:]
    ids = ids[(ids >= 0) & (ids < len(layer.weight))]
    if (pad := model.setting("pad_token_id")) is not None:
        ids = ids[ids != pad]
    rows: Tensor = layer.weight.detach()[ids].float()
    if len(rows) < _MIN_LABELS:
        return None
    gaps = torch.linalg.vector_norm(rows.diff(dim=0), dim=1)
    if not (same := ids[1:][gaps < _SAME_ROWS * gaps.median()].tolist()):
        return None
    name = patient.index.module_names.get(layer, "")
    return finding(
        "frozen-new-weights",
        f"Token {same[0]} and at least one other in the batch have the same embedding, as added "
        f"tokens do at first. `{name}` is frozen, so the model can never tell them apart.",
        "Train the new rows. With PEFT, use `trainable_token_indices`, or name the embedding and "
        "the output layer in `modules_to_save`.",
        where=name,
    )
