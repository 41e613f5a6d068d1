"""Models with random weights on a real decision model's architecture, metadata and template."""

import os
import subprocess
import sys
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from tests.models.cache import cached_folder
from tests.models.catalogue import TINY_MODELS
from tests.models.source import DISTRIBUTION, llama_cpp_source

GENERATOR = Path(__file__).with_name("generate")
MODEL_FILES = {name: f"{name}.gguf" for name in TINY_MODELS}
PROJECTOR_FILES = {name: f"{name}.mmproj.gguf" for name, model in TINY_MODELS.items() if model.has_projector}


def tiny_model(family: str) -> Path:
    """The F32 model of a few megabytes on which the family's answers in `tests/conformance/` were recorded.

    "smolvlm" is no family: it is a plain vision chat model.
    """
    return _tiny_folder() / MODEL_FILES[family]


def tiny_projector(family: str) -> Path | None:
    """The media encoders that belong to `tiny_model(family)`, if the family takes media."""
    return _tiny_folder() / PROJECTOR_FILES[family] if TINY_MODELS[family].has_projector else None


def timing_model(name: str = "lfm2-d1-350m") -> Path:
    """One of `TIMING_MODELS`, at a real model's size, in Q8_0. Its speed is realistic and its answers mean nothing.

    d1-omni has a projector beside it, whose encoders are tiny.
    """
    files = [f"{name}.gguf", *([f"{name}.mmproj.gguf"] if name == "lfm2-d1-omni-350m" else [])]
    return _generated(name, [name], files) / files[0]


def _tiny_folder() -> Path:
    # All at once, since loading the converter and its vocabularies takes longer than writing the models.
    return _generated("tiny", TINY_MODELS, [*MODEL_FILES.values(), *PROJECTOR_FILES.values()])


def _generated(folder_name: str, models: Iterable[str], files: list[str]) -> Path:
    # A host without llama.cpp's source cannot generate models, and is given those that it needs.
    if model_directory := os.environ.get("TEST_MODEL_DIRECTORY"):
        return Path(model_directory)

    def write(folder: Path) -> None:
        # Run as a top-level package: importing `tests.models` would load the installed `gguf` before llama.cpp's own.
        command = [sys.executable, "-m", GENERATOR.name, llama_cpp_source(), folder, *models]
        subprocess.run(command, cwd=GENERATOR.parent, check=True)

    code = GENERATOR.glob("*.py")
    return cached_folder(f"random/{folder_name}", files, write, code=code, inputs=version(DISTRIBUTION))
