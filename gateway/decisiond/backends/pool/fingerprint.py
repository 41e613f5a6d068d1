"""Tells one model's files from another's by their content, without reading gigabytes."""

import os
from hashlib import sha256

from decisiond.sources import ModelFiles

_SAMPLES, _SAMPLE_BYTES = 128, 4096


def sample_digest(files: ModelFiles) -> str:
    digest = sha256()
    for path in files.paths():
        try:
            with path.open("rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                digest.update(str(size).encode())
                for sample in range(_SAMPLES):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, size * sample // _SAMPLES))
        except OSError:
            # The worker that loads it says what is wrong.
            digest.update(b"unreadable")
    return digest.hexdigest()
