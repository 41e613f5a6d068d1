"""Tar archives that are compressed with xz on all cores, and stored in numbered parts."""

import io
import lzma
import os
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MAX_PART_BYTES = 15 * 2**20
# Each chunk is an xz stream of its own, and concatenated streams are a valid xz file.
CHUNK_BYTES = 16 * 2**20
FILTERS = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": CHUNK_BYTES}]


def find_parts(directory: Path, name: str) -> list[Path]:
    return sorted(directory.glob(f"{name}.tar.xz.*"))


def remove_parts(directory: Path, name: str) -> None:
    for part in find_parts(directory, name):
        part.unlink()


def write_archive(source_directory: Path, output_directory: Path, name: str) -> int:
    """Write the contents of `source_directory` to `NAME.tar.xz.00` and further parts, and return their total size."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.add(source_directory, ".")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as executor:
        chunks = _split_bytes(buffer.getvalue(), CHUNK_BYTES)
        compressed = b"".join(executor.map(lambda chunk: lzma.compress(chunk, filters=FILTERS), chunks))
    remove_parts(output_directory, name)
    for index, part in enumerate(_split_bytes(compressed, MAX_PART_BYTES)):
        (output_directory / f"{name}.tar.xz.{index:02}").write_bytes(part)
    return len(compressed)


def read_parts(directory: Path, name: str) -> bytes:
    return b"".join(map(Path.read_bytes, find_parts(directory, name)))


def extract_archive(compressed: bytes, target_directory: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(lzma.decompress(compressed))) as archive:
        archive.extractall(target_directory, filter="tar")


def _split_bytes(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data), size)]
