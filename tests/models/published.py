"""Small trained models from the Hugging Face hub, at pinned revisions, through the converter that the demo uses."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from decisiond.sources.demo import FLAN_T5, SMOLLM2, Checkpoint
from tests.models.cache import REPOSITORY, cached_model

FLAN_T5_SIZES = {
    "small": replace(FLAN_T5, repository="google/flan-t5-small", revision="0fc9ddf78a1e988dac52e2dac162b0ede4fd74ab"),
    "base": FLAN_T5,
}


def flan_t5(size: str) -> Path:
    """Flan-T5 "small" or "base"."""
    return _converted(f"flan-t5-{size}", FLAN_T5_SIZES[size])


def flan_t5_checkpoint(size: str) -> Path:
    return FLAN_T5_SIZES[size].download()


def smollm2() -> Path:
    """SmolLM2-135M-Instruct: a chat model with no decision type."""
    return _converted("smollm2-135m-instruct", SMOLLM2)


def _converted(name: str, checkpoint: Checkpoint) -> Path:
    def write(target: Path) -> None:
        command = [sys.executable, "-m", "decisiond_worker.convert", checkpoint.download(), target]
        subprocess.run(command, cwd=REPOSITORY, check=True)

    code = (REPOSITORY / "workers" / "decisiond_worker" / "convert").glob("*.py")
    return cached_model(name, write, code=code, inputs=checkpoint.revision)
