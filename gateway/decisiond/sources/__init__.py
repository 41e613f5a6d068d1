"""From a model's source to GGUF files on this machine."""

from dataclasses import dataclass
from pathlib import Path

from decisiond.errors import StartupError
from decisiond.sources.files import (
    absolute_path,
    is_file,
    local_path,
    missing_projector_message,
    part_paths,
    require_gguf,
    sibling_projector,
)
from decisiond.sources.gguf_header import count_parameters
from decisiond.sources.names import DEMO_SOURCES, NO_PROJECTOR, SOURCE_FORMS, parse_hub_source

__all__ = ["ModelFiles", "ModelSize", "fetch"]


@dataclass(frozen=True)
class ModelSize:
    file_bytes: int
    parameter_count: int


@dataclass(frozen=True)
class ModelFiles:
    model: Path
    projector: Path | None

    def stamp(self) -> tuple[object, ...]:
        """Changes when any of the files is replaced or written to."""
        found = (path.stat() for path in self.paths() if path.exists())
        return tuple((each.st_dev, each.st_ino, each.st_size, each.st_mtime_ns) for each in found)

    def read_size(self) -> ModelSize:
        paths = self.paths()
        return ModelSize(sum(path.stat().st_size for path in paths), sum(map(count_parameters, paths)))

    def paths(self) -> list[Path]:
        return [*part_paths(self.model), *filter(None, [self.projector])]


def fetch(source: str, revision: str | None, projector: str | None = None) -> ModelFiles:
    """Blocks while it downloads or converts. What has been fetched once needs no network again.

    `projector` is a file, or the word for text only. Without it, the source's own is used, if it has one.
    """
    named = absolute_path(projector, Path()) if projector and projector != NO_PROJECTOR else None
    if named and not is_file(named):
        raise StartupError(missing_projector_message(named))
    model, own = _fetch_source(source, revision, with_projector=projector is None)
    chosen = named or own
    return ModelFiles(require_gguf(model), require_gguf(chosen) if chosen else None)


def _fetch_source(source: str, revision: str | None, with_projector: bool) -> tuple[Path, Path | None]:
    if path := local_path(source, Path()):
        model = require_gguf(path)
        return model, sibling_projector(model) if with_projector else None
    # These two load huggingface_hub, which a gateway that serves only files need not pay for.
    from decisiond.sources.demo import fetch_demo
    from decisiond.sources.hub import fetch_files

    if source in DEMO_SOURCES:
        return fetch_demo(source), None
    if hub_source := parse_hub_source(source):
        return fetch_files(hub_source, revision, with_projector)
    raise StartupError(f"{source!r} is neither a file nor a repository; give {SOURCE_FORMS}")
