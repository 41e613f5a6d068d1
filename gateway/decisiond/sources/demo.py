"""The demo's models, which are published as safetensors and converted to GGUF once."""

import logging
import subprocess
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import cached_assets_path, hf_hub_download

from decisiond.errors import StartupError
from decisiond.sources.hub import explained_failures
from decisiond.sources.names import DEMO_SOURCE, SMOLLM2_SOURCE
from decisiond.worker_python import build_worker_command, describe_failure

log = logging.getLogger("decisiond")


@dataclass(frozen=True)
class Checkpoint:
    repository: str
    revision: str
    files: tuple[str, ...]

    def download(self) -> Path:
        # File by file and by commit, so that nothing is asked of the network once they are cached.
        (folder,) = {Path(hf_hub_download(self.repository, name, revision=self.revision)).parent for name in self.files}
        return folder


FLAN_T5 = Checkpoint(
    "google/flan-t5-base",
    "7bcac572ce56db69c1ea7c8af255c5d7c9672fc2",
    ("config.json", "model.safetensors", "spiece.model"),
)
SMOLLM2 = Checkpoint(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"),
)
_CHECKPOINTS = {DEMO_SOURCE: FLAN_T5, SMOLLM2_SOURCE: SMOLLM2}


def fetch_demo(source: str) -> Path:
    checkpoint = _CHECKPOINTS[source]
    repository, name = checkpoint.repository, checkpoint.repository.partition("/")[2]
    with explained_failures(repository, checkpoint.revision):
        output = cached_assets_path("decisiond", repository, checkpoint.revision) / f"{name}-Q8_0.gguf"
        if output.is_file():
            return output
        folder = checkpoint.download()
    log.info("converting %s to GGUF, once", repository)
    # The converter needs numpy, which stays out of the gateway's process.
    command = build_worker_command("decisiond_worker.convert", str(folder), str(output), "--name", name)
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        cause = describe_failure(result)
        raise StartupError(f"cannot convert {repository} ({cause}); check free memory, and room in {output.parent}")
    return output
