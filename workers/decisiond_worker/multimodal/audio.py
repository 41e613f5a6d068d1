"""Decodes audio to mono at the model's sample rate."""

import io
from collections.abc import Iterator

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from decisiond_worker.multimodal.containers import validate_container
from decisiond_worker.multimodal.errors import CorruptMediaError, InvalidMediaError

MAX_SECONDS = 300
MAX_CHANNELS = 8
MIN_SAMPLE_RATE = 1_000
MAX_SAMPLE_RATE = 384_000

_BLOCK_FRAMES = 65_536
_UNKNOWN_FRAMES = 2**63 - 1


class _SafeSeekBuffer(io.BytesIO):
    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        """A corrupt header can request any offset, and an exception in libsndfile's callback is only printed."""
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):
            return super().seek(0, io.SEEK_END)


class _SequentialSoundFile(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Otherwise soundfile seeks after each block, which corrupts MP3 and fails on a FLAC of unknown length."""
        return False


def decode_audio(data: bytes, sample_rate: int) -> NDArray[np.float32]:
    try:
        with _SequentialSoundFile(_SafeSeekBuffer(validate_container(data))) as sound_file:
            _check_header(sound_file)
            blocks = _iter_mono_blocks(sound_file)
            if sound_file.samplerate != sample_rate:
                blocks = _resample_blocks(blocks, sound_file.samplerate, sample_rate)
            samples = np.concatenate([np.empty(0, np.float32), *blocks])
    except soundfile.SoundFileError as error:
        raise CorruptMediaError("audio") from error
    if not len(samples):
        raise InvalidMediaError("The audio has no samples; send a file that is not empty")
    if not np.isfinite(samples).all():
        raise InvalidMediaError("The audio has samples that are not finite numbers; export it again as 16-bit PCM")
    return samples


def _check_header(sound_file: _SequentialSoundFile) -> None:
    if not MIN_SAMPLE_RATE <= sound_file.samplerate <= MAX_SAMPLE_RATE:
        raise InvalidMediaError(
            f"The audio's sample rate is {sound_file.samplerate} Hz; "
            f"resample it to between {MIN_SAMPLE_RATE} and {MAX_SAMPLE_RATE} Hz"
        )
    if sound_file.channels > MAX_CHANNELS:
        raise InvalidMediaError(
            f"The audio has {sound_file.channels} channels, and the limit is {MAX_CHANNELS}; mix it down"
        )
    if sound_file.frames != _UNKNOWN_FRAMES and sound_file.frames > MAX_SECONDS * sound_file.samplerate:
        seconds = sound_file.frames / sound_file.samplerate
        raise InvalidMediaError(
            f"The audio lasts {seconds:.1f} s, and the limit is {MAX_SECONDS} s; send a shorter file"
        )


def _iter_mono_blocks(sound_file: _SequentialSoundFile) -> Iterator[NDArray[np.float32]]:
    num_frames = 0
    while len(block := sound_file.read(_BLOCK_FRAMES, "float32", always_2d=True)):
        num_frames += len(block)
        if num_frames > MAX_SECONDS * sound_file.samplerate:
            raise InvalidMediaError(f"The audio lasts longer than the limit of {MAX_SECONDS} s; send a shorter file")
        with np.errstate(all="ignore"):
            mono = block.mean(axis=1)
        yield mono
    if num_frames < sound_file.frames < _UNKNOWN_FRAMES:
        raise CorruptMediaError("audio")


def _resample_blocks(
    blocks: Iterator[NDArray[np.float32]], source_rate: int, target_rate: int
) -> Iterator[NDArray[np.float32]]:
    stream = soxr.ResampleStream(source_rate, target_rate, num_channels=1, dtype="float32")
    yield from map(stream.resample_chunk, blocks)
    yield stream.resample_chunk(np.empty(0, np.float32), last=True)
