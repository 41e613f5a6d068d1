"""Pictures and clips through whole models."""

import base64

import pytest
from PIL import Image
from typesafe_sdk import Image as SdkImage
from typesafe_sdk import Noul, TypeSafeClient

from tests.harness import Gateway
from tests.models import tiny_model
from tests.pictures import blocks, clip, picture, saved

NOUL = {"type": "noul", "instructions": "Is it broken?"}
OCR = "openbmb-minicpm-ocr-jev"
SEEING = ["lfm2-d1", "lfm2-d1-omni", "lfm3-d1", "clef", "openjev", "pplx-decider", "vllm-d3", "h2o-lightning"]
EXIF_ORIENTATION, TURN_CLOCKWISE = 0x0112, 6


def b64(data):
    return base64.b64encode(data).decode()


def url(data):
    return f"data:image/png;base64,{b64(data)}"


def yes(gateway, model, state="A parcel.", **fields):
    return gateway.ask(state, {"q": NOUL}, model=model, **fields).probabilities["q", "noul"]


@pytest.mark.parametrize("model", ["lfm2-d1", "lfm2-d1-omni"])
def test_the_same_picture_in_each_wire_form_gives_the_same_answer(every_family, model):
    data = picture()
    inline = {"PIC": {"type": "image", "format": "png", "data_base64": b64(data)}}
    answers = [
        yes(every_family, model, images=[url(data)]),
        yes(every_family, model, images=[b64(data)]),
        yes(every_family, model, images=[{"content_type": "image/png", "base64": b64(data)}]),
        yes(every_family, model, files=[url(data)]),
        yes(every_family, model, media=[{"type": "image", "data": b64(data)}]),
        yes(every_family, model, "PIC A parcel.", assets=inline),
    ]
    image, questions = SdkImage(data), {"q": Noul(instructions=NOUL["instructions"])}
    with TypeSafeClient(base_url=every_family.url, api_key="any") as client, client.attach_assets(image):
        reply = client.system_one(model=model, state=f"{image} A parcel.", questions=questions)
    assert [*answers, reply.nouls["q"].noul] == pytest.approx([answers[0]] * 7, abs=0.002)
    assert abs(answers[0] - yes(every_family, model, images=[url(picture(1))])) > 0.005
    in_array = yes(every_family, model, ["A parcel.", {"type": "image_url", "image_url": {"url": url(data)}}])
    assert in_array == pytest.approx(yes(every_family, model, ["A parcel."], images=[url(data)]), abs=0.002)


def test_a_rotated_phone_photo_gives_the_answer_of_the_upright_one(every_family):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = TURN_CLOCKWISE
    sideways = blocks().transpose(Image.Transpose.ROTATE_90)
    photos = [(blocks(), {}), (sideways, {"exif": exif}), (sideways, {})]
    upright, tagged, untagged = (
        yes(every_family, "lfm2-d1", images=[b64(saved(image, "JPEG", quality=95, subsampling=0, **options))])
        for image, options in photos
    )
    assert tagged == pytest.approx(upright, abs=0.002)
    assert untagged != pytest.approx(upright, abs=0.005)


@pytest.mark.parametrize(
    ("model", "data"),
    [*((model, picture(7)) for model in SEEING), ("lfm2-d1-omni", clip(0.7))],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_six_questions_run_the_encoder_once_and_a_repeat_not_at_all(every_family, model, data):
    questions = {f"q{number}": {"type": "noul", "instructions": f"Is there a {number}?"} for number in range(6)}
    before = every_family.metric("media_encoded_total", model=model)
    for state in "A parcel.", "Another state.":
        assert every_family.ask(state, questions, model=model, files=[b64(data)]).status == 200
        assert every_family.metric("media_encoded_total", model=model) == before + 1


def test_a_picture_is_computed_once_for_a_family_that_shares(every_family):
    questions = {f"q{number}": {"type": "noul", "instructions": f"Is there a {number}?"} for number in range(6)}
    first, again = (
        every_family.ask("A parcel.", questions, model="lfm2-d1", images=[url(picture(8))]).usage for _ in range(2)
    )
    assert again["computed_tokens"] < first["computed_tokens"] <= first["input_tokens"] < first["prompt_tokens"] / 2


@pytest.mark.parametrize("kind", ["FLAC", "MP3", "OGG"])
@pytest.mark.parametrize("rate", [8_000, 44_100])
def test_a_clip_takes_the_same_tokens_in_any_format_and_rate(every_family, kind, rate):
    plain, other = (
        every_family.ask(None, {"q": NOUL}, model="lfm2-d1-omni", audio=[b64(data)]).usage
        for data in (clip(), clip(1, rate, kind))
    )
    assert other["prompt_tokens"] == pytest.approx(plain["prompt_tokens"], abs=3)


@pytest.mark.parametrize("model", ["lfm2-d1-omni", "lfm3-d1-omni"])
@pytest.mark.parametrize(
    "data",
    [clip(0.0001), clip(0.05), saved(Image.new("RGB", (1, 1))), saved(Image.new("RGB", (100, 1)))],
    ids=["sample", "click", "pixel", "line"],
)
def test_the_smallest_media_harms_no_worker(every_family, model, data):
    assert every_family.ask("x", {"q": NOUL}, model=model, files=[b64(data)]).status in (200, 422)
    assert every_family.metric("worker_restarts_total") == 0


@pytest.mark.parametrize(
    ("model", "fields", "location", "message"),
    [
        ("lfm2-d1", {"images": [url(picture()), url(picture()[:-80])]}, ["images", 1], "truncated or corrupt"),
        ("lfm2-d1", {"audio": [b64(clip())]}, ["audio", 0], "only text and image"),
        ("lev", {"images": [url(picture())]}, ["images", 0], "only text"),
        ("lfm2-d1", {"images": [b64(saved(Image.new("1", (9000, 9000))))]}, ["images", 0], "megapixels"),
        ("lfm2-d1-omni", {"files": [b64(clip(301, 1000))]}, ["files", 0], "300"),
        ("lfm2-d1-omni", {"files": [url(picture()), b64(clip())]}, ["files", 1], "one kind"),
        (
            "lfm2-d1-omni",
            {"questions": {"q": {"type": "noul", "instructions": {"type": "audio", "data": b64(clip())}}}},
            ["questions", "q", "instructions"],
            "spoken",
        ),
        (OCR, {"images": [url(picture())], "questions": {"q": {"type": "noul"}}}, ["images"], "the original"),
        (OCR, {"images": [url(picture())] * 2}, ["questions", "q"], "fixed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_media_is_named_and_harms_no_worker(every_family, model, fields, location, message):
    fault = every_family.post({"model": model, "state": "x", "questions": {"q": NOUL}} | fields).fault
    assert fault["loc"] == ["body", *location] and message in fault["msg"]
    assert every_family.metric("worker_restarts_total") == 0


def test_a_picture_is_not_encoded_again_in_another_place(every_family):
    x, y = url(picture(11)), url(picture(12))
    before = every_family.metric("media_encoded_total", model="lfm2-d1")
    assert len({yes(every_family, "lfm2-d1", images=images) for images in ([x, x], [y], [x, y], [y, x])}) == 4
    assert every_family.metric("media_encoded_total", model="lfm2-d1") == before + 2


def test_spoken_questions_are_bounded_by_their_length_not_their_bytes(every_family):
    spoken = {"type": "noul", "instructions": {"type": "audio", "data": b64(clip(250, 1000, "FLAC"))}}
    fault = every_family.ask("x", dict.fromkeys("abcd", spoken), model="lfm3-d1-omni").fault
    assert (fault["loc"], fault["type"]) == (["body", "questions", "c", "instructions"], "too_long")


def test_a_state_too_long_for_the_ocr_model_is_named_and_never_cut(every_family):
    reply = every_family.ask(
        "so " * 33_000, {"q": {"type": "noul"}}, model=OCR, images=[url(picture())] * 2, truncate=True
    )
    assert reply.fault["loc"] == ["body", "state"]


def test_the_end_of_a_long_clip_is_not_dropped_unseen(every_family):
    body = {"model": "lfm2-d1-omni", "state": None, "questions": {"q": NOUL}, "audio": [b64(clip(45))]}
    assert "45.00 s and the limit is 30 s" in every_family.post(body).fault["msg"]
    assert every_family.post(body | {"truncate": True}).json["answers"]["q"]["x_truncated"] == {"audio": 188}


def test_a_picture_that_the_sdk_was_not_given_is_missed_aloud(every_family):
    state = f"Product: {SdkImage(picture())}"
    assert "was not sent" in every_family.ask(state, {"q": NOUL}, model="lfm2-d1").fault["msg"]


def test_models_say_what_they_read(every_family):
    listed = {model["name"]: model for model in every_family.get("/v1/models").json["models"]}
    assert all(model["x_family"] == name for name, model in listed.items())
    assert [listed[name]["input_modalities"] for name in ("laya", "lfm2-d1", "lfm2-d1-omni")] == [
        ["text"],
        ["text", "image"],
        ["text", "image", "audio"],
    ]
    assert [(listed[name]["x_context"], listed[name]["x_max_options"]) for name in ("laya", "openjev")] == [
        (8192, 255),
        (32768, 52),
    ]


def test_without_its_projector_a_model_refuses_pictures_and_says_why():
    with Gateway({"d1": {"source": tiny_model("lfm2-d1"), "projector": "none"}}) as gateway:
        assert "`projector`" in gateway.ask("x", {"q": NOUL}, images=[url(picture())]).fault["msg"]
    assert "`projector`" in Gateway({"ocr": {"source": tiny_model(OCR), "projector": "none"}}).startup_error()
