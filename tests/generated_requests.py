"""Seeded /v1/systemone requests that probe the corners of each decision family's prompt.

`benchmarks/compare.py` sends them to llama-server too, and says what is left out for that reason.
"""

import base64
import io
import random
import string
import wave
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from tests.workloads import SUBJECTS, TAILS, THINGS, VERBS, Request

Question = dict[str, Any]

SCRIPTS = [
    *("包裹还没到", "荷物がまだ届きません", "환불해 주세요", "Где мой заказ?", "Πού είναι το δέμα;", "أين طلبي؟"),
    *("איפה ההזמנה", "मेरा पार्सल कहाँ है", "พัสดุอยู่ไหน", "Đơn hàng ở đâu", "Größe ändern", "İptal ışığı", "ǅ ß ﬁ"),
    *(
        "café",
        "cafe\u0301",
        "Ｆｕｌｌ １２３",
        "📦",
        "👩\u200d👩\u200d👧",
        "🇧🇷",
        "𝔘𝔫𝔦",
        "\u202eabc",
        "\ufeff",
        "\ufffd",
    ),
]
PUNCTUATION = [
    *('"quoted"', "it's", "I'LL", "back\\slash", "\\n", "<b>&amp;</b>", "a < b > c", "{{ state }}", "{% if x %}"),
    *("%s {0}", "snake_case_name", "1234567", "-0.50", "...", "###", "<|", "|>", "<|no such|>", "\x01\x7f", "None"),
    *("QUESTION:\n", "Options:", "\n\nA: yes"),
]
# Every family leaves these as its vocabulary has them.
USER_DEFINED_SPELLINGS = ["<think>", "</think>", "<tool_call>", "[unused3]", "|||EMAIL_ADDRESS|||"]
WHITE_SPACE = [" ", "  ", "     ", "\n", "\n\n", "\t", "\r\n", " \n ", "\u00a0", "\u3000", "\u2028", "\x0b", "\x1c"]
FLOATS = [0.0, -0.0, 1.0, -2.0, 19.5, -0.25, 0.1 + 0.2, 1234.56789, 1e-4, 1e-7, 2.5e15, 1e16, -1.5e300]
INTEGERS = [0, 1, -1, 42, -273, 2**31, 2**53 + 1, 2**63 - 1, -(2**63)]
FIELD_NAMES = [
    "zone",
    "id",
    "Amount",
    "_note",
    "10",
    "2",
    "",
    " ",
    "a b",
    "é",
    "客户",
    "📦",
    "ｚ",
    'q"',
    "items",
    "<k>",
]
OPTION_KEYS = [
    "billing",
    "Sales",
    "other_thing",
    "a b",
    "10",
    "2",
    "true",
    "no",
    "配送",
    "é",
    "📦",
    " pad ",
    "x\ny",
    "A",
]
QUESTION_IDS = ["a", "Z", "10", "2", "is late?", "né", "问题", "📦", 'say "x"', "a.b/c", "<id>", "type", " ", "x\ny"]
# Each is one token in every tiny vocabulary, so that a count of words is a count of tokens.
ONE_TOKEN_WORDS = ["the", "of", "and", "to", "in", "is", "for", "that", "on", "with"]
# Both sides of where a family changes its labels, its temperature or its budgets.
OPTION_COUNTS = [8, 9, 10, 11, 26, 27, 44, 45, 52, 53, 100, 101, 254, 255]
SAMPLE_RATE = 16_000

QWEN_CONTROL = ("<|im_end|>", "<|im_start|>", "<|endoftext|>", "<|box_end|>", "<|fim_suffix|>", "<|vision_start|>")
LFM_BARRED_CONTROL = ("<|im_end|>", "<|startoftext|>", "<|mask|>", "<|reserved_8|>", "<|image_start|>")
LOOKALIKES = ("<|not_a_token|>", "<|<|im_end|>|>")
CLEF_MARKERS = ("<<clef:", "<<clef:sep>>", "<<clef:option>>", "<<clef:question>>")
D1_OMNI_MARKERS = ("<<d1omni:", "<<d1omni:sep>>", "<<d1omni:state>>", "<<d1omni:option>>")


@dataclass(frozen=True)
class Budgets:
    """The token counts at which a family starts to cut."""

    option: int
    question: int
    state_with_image: int = 0


def _laya_budgets(options: int) -> Budgets:
    head, reserved_for_question = 192, 16
    option = min(48, max(4, (head - reserved_for_question) // options))
    return Budgets(option, question=max(8, head - options * option))


def _d1_omni_budgets(options: int) -> Budgets:
    shared, text_with_image = max(96, 24 * options + 32), 896
    return Budgets(max(2, shared // options - 3), shared, state_with_image=max(0, text_with_image - 2 * shared))


@dataclass(frozen=True)
class Traits:
    """What a request to a family may hold. Some families escape the values of an object but not its keys."""

    escaped_anywhere: tuple[str, ...] = ()
    escaped_in_values: tuple[str, ...] = ()
    null_state: bool = False
    sees: bool = False
    hears: bool = False
    mixes_media: bool = True
    spoken_questions: bool = False
    judges_ocr: bool = False
    budgets: Callable[[int], Budgets] | None = None


LFM3_SPELLINGS = (*LFM_BARRED_CONTROL, "<image>", *LOOKALIKES)
QWEN_SPELLINGS = (*QWEN_CONTROL, *LOOKALIKES)
TRAITS = {
    "lfm2-d1": Traits(null_state=True, sees=True),
    "lfm2-d1-omni": Traits(
        escaped_anywhere=(*LFM_BARRED_CONTROL, *LOOKALIKES),
        escaped_in_values=D1_OMNI_MARKERS,
        null_state=True,
        sees=True,
        hears=True,
        mixes_media=False,
        budgets=_d1_omni_budgets,
    ),
    "granite-switch": Traits(),
    "lfm3-d1": Traits(escaped_anywhere=LFM3_SPELLINGS, null_state=True, sees=True),
    "lfm3-d1-omni": Traits(
        escaped_anywhere=LFM3_SPELLINGS, null_state=True, sees=True, hears=True, spoken_questions=True
    ),
    "laya": Traits(escaped_in_values=("[MASK]", "[[MASK]MASK]"), budgets=_laya_budgets),
    "kev": Traits(escaped_anywhere=QWEN_SPELLINGS),
    "lev": Traits(),
    "clef": Traits(escaped_in_values=CLEF_MARKERS, sees=True),
    "nimble": Traits(escaped_anywhere=QWEN_SPELLINGS),
    "openjev": Traits(sees=True),
    "pplx-decider": Traits(sees=True),
    "vllm-d3": Traits(null_state=True, sees=True),
    "vllm-decision2": Traits(escaped_in_values=CLEF_MARKERS),
    "h2o-lightning": Traits(escaped_anywhere=QWEN_SPELLINGS, sees=True),
    "openbmb-minicpm-ocr-jev": Traits(escaped_anywhere=QWEN_SPELLINGS, sees=True, judges_ocr=True),
}


def generated_request(family: str, seed: int, number: int) -> Request:
    """Depends only on its arguments, so that one request can be made again without those before it."""
    return _Author(TRAITS[family], random.Random(f"{seed}/{family}/{number}")).request()


class _Author:
    def __init__(self, traits: Traits, chance: random.Random):
        self._traits = traits
        self._random = chance

    def request(self) -> Request:
        traits = self._traits
        if traits.judges_ocr:
            return self._ocr_request()
        return self._one_of(
            {
                self._small_request: 64,
                self._many_options: 8,
                self._many_questions: 3,
                self._long_state: 3,
                self._around_budgets: 24 if traits.budgets else 0,
                self._with_media: 14 if traits.sees else 0,
                self._with_spoken_question: 8 if traits.spoken_questions else 0,
            }
        )

    def _one_of(self, weight_by_maker: dict[Callable[[], Any], int]) -> Any:
        return self._random.choices(list(weight_by_maker), list(weight_by_maker.values()))[0]()

    def _happens(self, probability: float) -> bool:
        return self._random.random() < probability

    def _small_request(self) -> Request:
        ids = self._random.sample(QUESTION_IDS, self._random.choice([1, 1, 1, 2, 2, 3]))
        if self._happens(0.1):
            ids[0] += self._escaped_spelling(is_field_name=False)
        return {"state": self._state(), "questions": {name: self._question() for name in ids}}

    def _many_options(self) -> Request:
        count = self._random.choice([*OPTION_COUNTS, self._random.randint(12, 255)])
        numbered = [str(number) for number in range(count)]
        keys = self._random.sample(string.ascii_letters if count <= 52 and self._happens(0.4) else numbered, count)
        criteria = {key: self._words(2) if self._happens(0.1) else None for key in keys}
        question = {"type": "choice", "instructions": self._sentence(), "criteria": criteria}
        return {"state": self._text(), "questions": {"many": question}}

    def _many_questions(self) -> Request:
        count = self._random.choice([16, 17, 17, 18, 33])
        shapes = [
            {"type": "noul"},
            {"type": "noul"},
            {"type": "choice", "criteria": {"y": None, "x": "late"}},
            {"type": "score", "criteria": ["low", "high"]},
        ]
        questions = {
            f"q{number}": self._random.choice(shapes) | {"instructions": self._words(2)} for number in range(count)
        }
        return {"state": self._state(), "questions": questions}

    def _long_state(self) -> Request:
        """Past a sliding window, and about as long as one or two micro-batches."""
        length = self._random.choice([128, 512, 1024]) - self._random.randrange(100)
        return {"state": self._words(length), "questions": {"b": self._question(), "a": self._question()}}

    def _around_budgets(self) -> Request:
        count = self._random.choice([2, 2, 3, 4, 5, 10, 19, 45])
        budgets = self._traits.budgets(count)
        kind = "noul" if count == 2 and self._happens(0.5) else "score" if count in (3, 10) else "choice"
        descriptions = [self._words_near(budgets.option) for _ in range(count)]
        keys = ["true", "false"] if kind == "noul" else string.ascii_letters[:count]
        criteria = descriptions if kind == "score" else dict(zip(keys, descriptions, strict=True))
        question = {"type": kind, "instructions": self._words_near(budgets.question), "criteria": criteria}
        request = {"state": self._text(), "questions": {"tight": question}}
        if budgets.state_with_image and self._happens(0.3):
            request |= {"state": self._words_near(budgets.state_with_image), "files": [self._image_url()]}
        return request

    def _with_media(self) -> Request:
        request = self._small_request()
        kinds = self._random.choices(["image", "audio"], [1, self._traits.hears], k=self._random.choice([1, 1, 2]))
        if "audio" in kinds and not self._traits.mixes_media:
            kinds = ["audio"]
        files, parts = [], []
        for kind in kinds:
            if self._happens(0.5):
                files.append(self._image_url() if kind == "image" else f"data:audio/wav;base64,{self._clip()}")
            else:
                parts.append(self._image_part() if kind == "image" else self._audio_part())
        if parts:
            request["state"] = self._chat(parts)
        elif self._traits.null_state and self._happens(0.3):
            request["state"] = None
        return request | ({"files": files} if files else {})

    def _with_spoken_question(self) -> Request:
        request = self._with_media() if self._happens(0.3) else self._small_request()
        self._random.choice(list(request["questions"].values()))["instructions"] = self._audio_part()
        return request

    def _ocr_request(self) -> Request:
        classes = dict.fromkeys(self._random.sample(["0", "1"], 2))
        question = self._random.choice([{"type": "noul"}, {"type": "choice", "criteria": classes}])
        return {
            "state": self._text(),
            self._random.choice(["files", "images"]): [self._image_url(), self._image_url()],
            "questions": {self._random.choice(QUESTION_IDS): question},
        }

    def _state(self) -> Any:
        null = 1 if self._traits.null_state else 0
        return self._one_of({self._text: 6, self._structure: 5, lambda: self._chat([]): 1, lambda: None: null})

    def _chat(self, media_parts: list[dict]) -> Any:
        parts = [*media_parts, *({"type": "text", "text": self._text()} for _ in range(self._random.randrange(3)))]
        self._random.shuffle(parts)
        messages = [{"role": "user", "content": parts}]
        if self._happens(0.5):
            messages.insert(self._random.randrange(2), {"role": "assistant", "content": self._text()})
        return {"messages": messages, "channel": "mail"} if self._happens(0.3) else messages

    def _question(self) -> Question:
        question = self._one_of({self._noul: 4, self._choice: 4, self._score: 2})
        if self._happens(0.92):
            question["instructions"] = self._content()
        return question

    def _noul(self) -> Question:
        if self._happens(0.4):
            return {"type": "noul"}
        sides = self._random.sample(["true", "false"], self._random.choice([0, 1, 1, 2, 2, 2]))
        return {"type": "noul", "criteria": {side: None if self._happens(0.1) else self._content() for side in sides}}

    def _choice(self) -> Question:
        count = self._random.choice([1, 2, 2, 2, 3, 3, 4, 5, 6])
        keys = self._random.sample(string.ascii_letters if self._happens(0.25) else OPTION_KEYS, count)
        if self._happens(0.15):
            keys[-1] += self._escaped_spelling(is_field_name=False)
        criteria = {key: self._content() if self._happens(0.5) else None for key in keys}
        if self._happens(0.05):
            criteria[self._random.choice(["", " "])] = self._sentence()
        return {"type": "choice", "criteria": criteria}

    def _score(self) -> Question:
        levels = [self._content() if self._happens(0.3) else self._words(2) for _ in range(self._random.randint(2, 10))]
        return {"type": "score", "criteria": levels}

    def _content(self) -> Any:
        return self._structure(depth=1) if self._happens(0.2) else self._text()

    def _structure(self, depth: int = 2) -> dict | list:
        values = [self._value(depth) for _ in range(self._random.choice([0, 1, 2, 2, 3, 3]))]
        if self._happens(0.35):
            return values
        names = self._random.sample(FIELD_NAMES, len(values))
        if names and self._happens(0.15):
            names[0] += self._escaped_spelling(is_field_name=True)
        return dict(zip(names, values, strict=True))

    def _value(self, depth: int) -> Any:
        return self._one_of(
            {
                self._fragment: 4,
                lambda: self._random.choice(FLOATS): 2,
                lambda: self._random.choice(INTEGERS): 1,
                lambda: self._random.choice([True, False, None, ""]): 2,
                lambda: self._structure(depth - 1): 3 if depth else 0,
            }
        )

    def _text(self) -> str:
        fragments = [self._fragment() for _ in range(self._random.choice([0, 1, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3]))]
        return self._random.choice(["", " "]).join(fragments)

    def _fragment(self) -> str:
        return self._one_of(
            {
                self._sentence: 2,
                lambda: self._words(3): 4,
                lambda: self._random.choice(SCRIPTS): 4,
                lambda: self._random.choice(PUNCTUATION): 3,
                lambda: self._random.choice(WHITE_SPACE): 3,
                lambda: self._random.choice(USER_DEFINED_SPELLINGS): 1,
                lambda: self._escaped_spelling(is_field_name=False) or self._words(1): 2,
            }
        )

    def _escaped_spelling(self, *, is_field_name: bool) -> str:
        spellings = self._traits.escaped_anywhere + (() if is_field_name else self._traits.escaped_in_values)
        return self._random.choice(spellings) if spellings else ""

    def _sentence(self) -> str:
        return " ".join(map(self._random.choice, (SUBJECTS, VERBS, THINGS, TAILS))) + "."

    def _words(self, count: int) -> str:
        return " ".join(self._random.choices(ONE_TOKEN_WORDS, k=count))

    def _words_near(self, budget: int) -> str:
        # Mostly below it, since a template adds a few tokens of its own.
        return self._words(max(1, budget + self._random.randint(-7, 2)))

    def _image_part(self) -> dict:
        return {"type": "image_url", "image_url": {"url": self._image_url()}}

    def _audio_part(self) -> dict:
        return {"type": "input_audio", "input_audio": {"data": self._clip(), "format": "wav"}}

    def _image_url(self) -> str:
        width, height = self._random.randint(16, 160), self._random.randint(16, 160)
        picture = Image.new("RGB", (width, height), tuple(self._random.randbytes(3)))
        for _ in range(5):
            corners = [(self._random.randrange(width), self._random.randrange(height)) for _ in range(3)]
            ImageDraw.Draw(picture).polygon(corners, fill=tuple(self._random.randbytes(3)))
        file = io.BytesIO()
        picture.save(file, "PNG")
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"

    def _clip(self) -> str:
        """A gliding tone, as a WAV file in base64."""
        seconds = np.arange(self._random.randint(SAMPLE_RATE // 5, SAMPLE_RATE)) / SAMPLE_RATE
        hertz = self._random.uniform(100, 2000) + self._random.uniform(0, 1500) * seconds
        file = io.BytesIO()
        with wave.open(file, "wb") as clip:
            clip.setnchannels(1)
            clip.setsampwidth(2)
            clip.setframerate(SAMPLE_RATE)
            clip.writeframes((9000 * np.sin(2 * np.pi * hertz * seconds)).astype("<i2").tobytes())
        return base64.b64encode(file.getvalue()).decode()
