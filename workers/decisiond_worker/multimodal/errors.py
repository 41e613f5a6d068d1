"""The errors that media decoding raises."""


class InvalidMediaError(Exception):
    """A client error. The message gives the cause and the remedy."""


class CorruptMediaError(InvalidMediaError):
    def __init__(self, media_kind: str) -> None:
        super().__init__(f"The {media_kind} is truncated or corrupt; send the complete file, or export it again")
