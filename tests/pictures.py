"""Small media files for tests."""

import io
import random

import numpy as np
import soundfile
from PIL import Image


def blocks(seed=0, width=192, height=128):
    """Flat 32-pixel squares, which JPEG keeps almost exactly."""
    colours = Image.frombytes(
        "RGB", (width // 32, height // 32), random.Random(seed).randbytes(3 * width * height // 1024)
    )
    return colours.resize((width, height), Image.Resampling.NEAREST)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def picture(seed=0):
    return saved(blocks(seed))


def clip(seconds=1.0, rate=16_000, kind="WAV"):
    file = io.BytesIO()
    soundfile.write(file, 0.3 * np.sin(2 * np.pi * 440 * np.arange(int(seconds * rate)) / rate), rate, format=kind)
    return file.getvalue()
