"""The error for a fit that cannot go on."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxboost.model.model import Model


class TrainingError(RuntimeError):
    """A method cannot work on this loss and data. `.model` holds the completed rounds."""

    def __init__(self, message: str, model: "Model") -> None:
        super().__init__(message)
        self.model = model

    def __reduce__(self) -> tuple[type, tuple[str, "Model"]]:
        return type(self), (str(self), self.model)
