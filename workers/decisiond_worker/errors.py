"""The errors that a worker reports to the gateway."""

from decisiond_worker.protocol.types import Location


class ModelError(Exception):
    """The model file cannot be served, or the model returned an unusable result."""


class UnsupportedInputError(Exception):
    """The model cannot process this input. The message gives the remedy, and `location` the path of the field."""

    def __init__(self, code: str, reason: str, location: Location | None = None) -> None:
        super().__init__(reason)
        self.code = code
        self.location = location
