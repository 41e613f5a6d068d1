"""Model files on this machine."""

import os
from pathlib import Path

from decisiond.errors import StartupError
from decisiond.sources.names import DEMO_SOURCES, NO_PROJECTOR, all_parts, looks_like_file, projector_names


def is_file(path: Path) -> bool:
    # Path.is_file raises on a forbidden folder or an overlong name.
    return os.path.isfile(path)  # noqa: PTH113


def absolute_path(name: str, folder: Path) -> Path:
    # Links stay unresolved, since the other parts of a split model lie beside the link and not beside its target.
    # Path.expanduser raises on an unknown user.
    return (folder / os.path.expanduser(name)).absolute()  # noqa: PTH111


def local_path(source: str, folder: Path) -> Path | None:
    """The absolute path that a source names, or None if it is no file source."""
    path = absolute_path(source, folder)
    return path if source not in DEMO_SOURCES and (looks_like_file(source) or is_file(path)) else None


def missing_file_message(path: Path) -> str:
    return f"there is no file at {path}; give a GGUF file's path, or a hub repository as owner/repo[:quant]"


def missing_projector_message(path: Path) -> str:
    return f"there is no file at {path}; give the path of the model's mmproj GGUF, or {NO_PROJECTOR} for text only"


def sibling_projector(model: Path) -> Path | None:
    return next(filter(is_file, map(model.with_name, projector_names(model.name))), None)


def part_paths(path: Path) -> list[Path]:
    return [path.with_name(name) for name in all_parts(path.name)]


def require_gguf(path: Path) -> Path:
    """Returns the file to load, which for a split model is its first part."""
    if not is_file(path):
        raise StartupError(missing_file_message(path))
    parts = part_paths(path)
    for part in parts:
        try:
            with part.open("rb") as file:
                head = file.read(32)
        except OSError as error:
            raise StartupError(f"{part} cannot be read ({error.strerror}); the model needs this file") from None
        if head.startswith(b"version https://git-lfs"):
            raise StartupError(f"{part} is a Git LFS pointer, not the model; run `git lfs pull` in its repository")
        if not head.startswith(b"GGUF"):
            # A safetensors file opens with an eight-byte length and then JSON.
            kind = "is safetensors, not GGUF" if head[8:10] == b'{"' else "is not a GGUF file"
            raise StartupError(f"{part} {kind}; download the model's GGUF, or convert it with llama.cpp")
    return parts[0]
