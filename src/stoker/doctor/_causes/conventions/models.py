"""Finding a library's model by its attributes, with no import of the library."""

from typing import Any, NamedTuple

from torch import nn

from stoker.doctor._patient import TracedPatient


class LibraryModel(NamedTuple):
    """The outermost model in the style of Hugging Face's `PreTrainedModel`."""

    name: str
    module: Any

    def setting(self, field: str) -> Any:
        """A field of its config, or of the part of that which is about text."""
        config = self.module.config
        parts = (config, getattr(config, "text_config", None), getattr(config, "decoder", None))
        return next((x for part in parts if (x := getattr(part, field, None)) is not None), None)

    def for_generation(self, field: str) -> Any:
        """The value that `generate` goes by."""
        value = getattr(getattr(self.module, "generation_config", None), field, None)
        return self.setting(field) if value is None else value

    @property
    def can_generate(self) -> bool:
        return bool(getattr(self.module, "can_generate", bool)())

    @property
    def output_layer(self) -> nn.Module | None:
        """The layer that gives a logit for each token, if there is one."""
        return self.module.get_output_embeddings()  # type: ignore[no-any-return]


def library_model(patient: TracedPatient) -> LibraryModel | None:
    for module, name in patient.index.module_names.items():
        # Wrappers pass attributes on, so the class is asked.
        if hasattr(type(module), "base_model_prefix") and hasattr(
            type(module), "get_output_embeddings"
        ):
            return LibraryModel(name, module)
    return None
