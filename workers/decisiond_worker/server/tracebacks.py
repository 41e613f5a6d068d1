"""Reports an unexpected error without its message, which may quote a client's text."""

import traceback
from pathlib import Path


def describe_error(error: BaseException) -> str:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return f"{type(error).__name__} at {' < '.join(f'{Path(frame.filename).name}:{frame.lineno}' for frame in frames)}"
