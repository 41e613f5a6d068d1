"""Image and audio decoding: common encodings, and files that must be rejected."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
import soundfile
from PIL import ExifTags, Image

from decisiond_worker.multimodal import InvalidMediaError, decode_audio, decode_image

RATE = 16_000
NOISE = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
BLOCKS = NOISE[:2, :3].repeat(16, 0).repeat(16, 1)
GRAY = BLOCKS[..., 0]
CODECS = [("WAV", "PCM_24"), ("FLAC", "PCM_16"), ("MP3", "MPEG_LAYER_III"), ("OGG", "VORBIS"), ("OGG", "OPUS")]


def encode_image(pixels, file_format, mode=None, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, file_format, **options)
    return file.getvalue()


def create_png(width, height, depth, color_type, row, transparent=None):
    chunks = [
        b"IHDR" + struct.pack(">IIBB3x", width, height, depth, color_type),
        *([b"tRNS" + transparent] if transparent else []),
        b"IDAT" + zlib.compress(b"\0" + row),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def create_tone(rate, seconds=1):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def encode_audio(samples, rate=RATE, file_format="WAV", subtype="PCM_16", **options):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=file_format, **options)
    return file.getvalue()


def decode_at_model_rate(data):
    return decode_audio(data, RATE)


IMAGES = {file_format: encode_image(NOISE, file_format) for file_format in ("JPEG", "PNG", "WEBP", "GIF", "BMP")}
IMAGES["progressive"] = encode_image(NOISE, "JPEG", progressive=True)
FILES = [pytest.param(decode_image, data, id=name) for name, data in IMAGES.items()]
FILES += [
    pytest.param(decode_at_model_rate, encode_audio(create_tone(24_000, 1.5), 24_000, *codec), id="-".join(codec))
    for codec in CODECS
]


@pytest.mark.parametrize(("file_format", "options"), [("PNG", {}), ("BMP", {}), ("WEBP", {"lossless": True})])
def test_a_lossless_image_decodes_to_its_pixels(file_format, options):
    pixels = decode_image(encode_image(NOISE, file_format, **options))
    assert np.array_equal(pixels, NOISE)
    assert pixels.dtype == np.uint8 and pixels.flags.c_contiguous


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (encode_image(BLOCKS, "JPEG", progressive=True, subsampling=0), BLOCKS),
        (encode_image(BLOCKS, "JPEG", "CMYK"), BLOCKS),
        (encode_image(GRAY, "JPEG"), GRAY[..., None]),
        (encode_image(BLOCKS, "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))], subsampling=0), BLOCKS),
        (encode_image(BLOCKS, "GIF"), BLOCKS),
        (encode_image(GRAY.astype(np.uint16) * 257, "PNG"), GRAY[..., None]),
        (encode_image(BLOCKS, "PNG", exif=b"Exif\0\0broken"), BLOCKS),
    ],
    ids=["progressive", "CMYK", "gray", "MPO", "GIF", "16 bits", "broken EXIF"],
)
def test_other_encodings_decode_to_the_same_image(data, expected):
    assert np.abs(decode_image(data).astype(int) - expected).max() <= 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_exif_orientation_is_applied(orientation):
    mirrored = BLOCKS[:, ::-1]
    rotations = [(BLOCKS, 0), (mirrored, 0), (BLOCKS, 2), (mirrored, 2), (mirrored, 1), (BLOCKS, 1), (mirrored, 3)]
    stored = np.rot90(*[*rotations, (BLOCKS, 3)][orientation - 1])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    upright = decode_image(encode_image(BLOCKS, "JPEG", subsampling=0))
    assert np.array_equal(decode_image(encode_image(stored, "JPEG", exif=exif, subsampling=0)), upright)


@pytest.mark.parametrize(
    ("data", "grays"),
    [
        (create_png(3, 1, 8, 6, bytes([0, 0, 0, 0, 0, 0, 0, 128, 9, 9, 9, 255])), [255, 127, 9]),
        (create_png(2, 1, 16, 4, struct.pack(">4H", 0, 0, 0x8080, 0xFFFF)), [255, 128]),
        (create_png(2, 1, 8, 2, bytes([7, 7, 7, 8, 8, 8]), b"\0\7" * 3), [255, 8]),
        (create_png(2, 1, 16, 2, b"\x10\x20" * 3 + b"\x20\x10" * 3, b"\x10\x20" * 3), [255, 32]),
        (create_png(2, 1, 16, 0, b"\x10\x20\x10\x21", b"\x10\x20"), [255, 16]),
        (create_png(2, 1, 4, 0, b"\x12", b"\0\1"), [255, 34]),
        (encode_image(np.array([[0, 51]], np.uint8), "PNG", "P", transparency=0), [255, 51]),
    ],
    ids=["alpha", "16-bit alpha", "tRNS", "16-bit tRNS", "16-bit gray tRNS", "4-bit tRNS", "palette"],
)
def test_transparency_is_composited_onto_white(data, grays):
    assert decode_image(data).tolist() == [[[gray] * 3 for gray in grays]]


def test_a_wav_at_the_target_rate_decodes_to_its_samples():
    samples = np.arange(-32768, 32768, dtype=np.int16).repeat(2)
    decoded = decode_at_model_rate(encode_audio(samples))
    assert decoded.dtype == np.float32
    assert np.array_equal(decoded, samples / 32768)


@pytest.mark.parametrize("codec", CODECS, ids="-".join)
@pytest.mark.parametrize(("rate", "gains"), [(8000, [1]), (48_000, [1.5, 0.5])])
def test_any_codec_and_rate_decodes_to_the_same_signal(codec, rate, gains):
    decoded = decode_at_model_rate(encode_audio(np.outer(create_tone(rate, 3), gains), rate, *codec))
    assert len(decoded) == 3 * RATE
    assert np.abs(decoded - create_tone(RATE, 3))[1000:-1000].max() < 0.1


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_a_streamed_wav_is_read_to_its_end(size):
    complete_file, size_field = encode_audio(create_tone(RATE)), struct.pack("<I", size)
    assert np.array_equal(
        decode_at_model_rate(complete_file[:4] + size_field + complete_file[8:40] + size_field + complete_file[44:]),
        decode_at_model_rate(complete_file),
    )


def encode_streamed_flac(samples, rate=RATE):
    data = encode_audio(samples, rate, "FLAC")
    return data[:22] + bytes(4) + data[26:]


def test_a_streamed_flac_is_read_to_its_end():
    assert np.array_equal(
        decode_at_model_rate(encode_streamed_flac(create_tone(RATE))),
        decode_at_model_rate(encode_audio(create_tone(RATE), RATE, "FLAC")),
    )


def test_an_mp3_is_read_to_its_end_whatever_its_header_says(capfd):
    loud_then_silent = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, RATE), np.zeros(3 * RATE)])
    complete_file = encode_audio(
        loud_then_silent, RATE, "MP3", "MPEG_LAYER_III", bitrate_mode="VARIABLE", compression_level=0.5
    )
    tagged = b"ID3\4\0\0\0\0\1\0" + b"x" * 128 + complete_file + b"TAG".ljust(128)
    assert np.array_equal(decode_at_model_rate(tagged), decode_at_model_rate(complete_file))
    assert len(
        decode_at_model_rate(complete_file[complete_file.index(complete_file[:2], 4) :])
    ) / RATE == pytest.approx(4, abs=0.2)
    assert len(decode_at_model_rate(tagged + tagged)) / RATE == pytest.approx(8, abs=0.3)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("decode", "data", "message_pattern"),
    [
        (decode_image, create_png(8001, 8000, 8, 0, b""), "8001 x 8000 .* 64 megapixels"),
        (decode_image, create_png(10**5, 10**5, 8, 0, b""), "64 megapixels"),
        (decode_image, create_png(101, 1, 8, 0, bytes(101)), "100 times"),
        (decode_image, encode_image(NOISE, "TIFF"), "another format"),
        *(
            (
                decode_image,
                encode_image(NOISE, file_format, save_all=True, append_images=[Image.fromarray(BLOCKS)]),
                "animation",
            )
            for file_format in ("GIF", "PNG", "WEBP")
        ),
        (decode_at_model_rate, encode_audio(np.zeros(301_000), 1000), "301.0 s, and the limit is 300 s"),
        (decode_at_model_rate, encode_streamed_flac(np.zeros(301_000), 1000), "limit of 300 s"),
        (decode_at_model_rate, encode_audio(np.zeros(10), 1), "1 Hz"),
        (decode_at_model_rate, encode_audio(np.zeros((10, 9))), "9 channels"),
        (decode_at_model_rate, encode_audio(np.zeros(0)), "no samples"),
        (decode_at_model_rate, encode_audio(np.array([0, np.nan] * 99), 8000, subtype="FLOAT"), "not finite"),
        (decode_at_model_rate, encode_audio(np.array([[np.inf, -np.inf]]), subtype="FLOAT"), "not finite"),
        (decode_at_model_rate, encode_audio(create_tone(RATE), file_format="AIFF"), "another format"),
        (decode_at_model_rate, encode_audio(create_tone(RATE), RATE, "OGG", "VORBIS") * 2, "several streams"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_rejection_names_its_cause(decode, data, message_pattern):
    with pytest.raises(InvalidMediaError, match=message_pattern):
        decode(data)


@pytest.mark.parametrize(("decode", "data"), FILES)
def test_a_file_truncated_at_any_offset_is_rejected(decode, data, capfd):
    ogg_pages = [start for start in range(len(data)) if data.startswith(b"OggS", start)]
    for length in [*range(60), *range(60, len(data) - 5, len(data) // 60), len(data) - 5, *ogg_pages]:
        with pytest.raises(InvalidMediaError):
            decode(data[:length])
    assert capfd.readouterr().err == ""


@pytest.mark.filterwarnings("ignore:::PIL", "error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("decode", "data"), FILES)
def test_a_corrupted_file_is_decoded_or_rejected(decode, data):
    rng, rejection_count = random.Random(1), 0
    for _ in range(150):
        corrupted = bytearray(data)
        for _ in range(rng.randint(1, 4)):
            corrupted[rng.randrange(rng.choice([64, len(data)]))] = rng.choice([0, 255, rng.randrange(256)])
        try:
            result = decode(bytes(corrupted))
        except InvalidMediaError:
            rejection_count += 1
        else:
            assert result.size and np.isfinite(result).all()
    assert rejection_count
