"""Decodes image and audio files to the pixels or samples that a media encoder takes."""

from decisiond_worker.multimodal.audio import decode_audio
from decisiond_worker.multimodal.errors import InvalidMediaError
from decisiond_worker.multimodal.images import decode_image

__all__ = ["InvalidMediaError", "decode_audio", "decode_image"]
