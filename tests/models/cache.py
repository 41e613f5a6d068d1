"""Keeps model files until the code or the inputs that made them change."""

import hashlib
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
CACHE = REPOSITORY / ".cache"


def cached_model(name: str, write: Callable[[Path], object], *, code: Iterable[Path], inputs: str) -> Path:
    """Return the model's path, first calling `write` with a temporary one if the model is missing or stale."""
    model = CACHE / "models" / f"{name}.gguf"
    stamp = model.with_suffix(".gguf.fingerprint")
    _refresh([model], stamp, _fingerprint(code, inputs), lambda drafts: write(drafts / model.name))
    return model


def cached_folder(
    name: str, files: Iterable[str], write: Callable[[Path], object], *, code: Iterable[Path], inputs: str
) -> Path:
    """Like `cached_model`, for files that are made together. `write` is given a temporary folder."""
    folder = CACHE / "models" / name
    _refresh([folder / file for file in files], folder / "fingerprint", _fingerprint(code, inputs), write)
    return folder


def _fingerprint(code: Iterable[Path], inputs: str) -> str:
    return hashlib.sha256(b"\0".join([inputs.encode(), *map(Path.read_bytes, sorted(code))])).hexdigest()


def _refresh(files: list[Path], stamp: Path, fingerprint: str, write: Callable[[Path], object]) -> None:
    if all(map(Path.is_file, [stamp, *files])) and stamp.read_text(encoding="ascii") == fingerprint:
        return

    stamp.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=stamp.parent, prefix=".partial-") as drafts:
        write(Path(drafts))
        # An interruption must not leave the old stamp vouching for a new file.
        stamp.unlink(missing_ok=True)
        for file in files:
            Path(drafts, file.name).replace(file)
    stamp.write_text(fingerprint, encoding="ascii")
