"""Labels: the single tokens that represent a question's options, and whose logits give the answer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain, pairwise, product, starmap
from string import ascii_letters, ascii_lowercase, ascii_uppercase
from typing import Protocol

from decisiond_worker.errors import ModelError, UnsupportedInputError
from decisiond_worker.prompt import Scores
from decisiond_worker.protocol.types import QuestionType
from decisiond_worker.runners.model_file import ModelFile, Tokenizer
from decisiond_worker.scores import check_finite

_NOUL_FORMS = {"true": ("yes", "Yes", "YES"), "false": ("no", "No", "NO")}
_MAX_OPTIONS = 255
_LETTER_PAIRS = tuple(map("".join, product(ascii_uppercase, repeat=2)))
_LETTER_CODES = (*ascii_uppercase, *_LETTER_PAIRS)
_NUMBER_CODES = tuple(f"{number:02}" for number in range(_MAX_OPTIONS))
_FALLBACK_CODES = (
    *ascii_uppercase,
    *_NUMBER_CODES[:100],
    *ascii_lowercase,
    *(f"#{n}" for n in range(200)),
    *_LETTER_PAIRS,
)


@dataclass(frozen=True, slots=True)
class Labels:
    """`texts` has one label for each option. A label may have several token forms, such as "yes" and "Yes"."""

    texts: tuple[str, ...]
    token_ids: tuple[int, ...]
    form_slices: tuple[slice, ...] = ()
    """Each option's range in `token_ids`. Empty if every option has one form."""

    @classmethod
    def from_forms(cls, texts: Iterable[str], forms: Sequence[Sequence[int]]) -> "Labels":
        bounds = pairwise(accumulate(map(len, forms), initial=0))
        return cls(tuple(texts), tuple(chain.from_iterable(forms)), tuple(starmap(slice, bounds)))

    def select_best_forms(self, scores: Scores) -> list[float]:
        """Return the highest logit among each option's forms."""
        logits: list[float] = scores.tolist()
        # `max` can skip a NaN.
        check_finite(sum(logits))
        return [max(logits[form_slice]) for form_slice in self.form_slices] if self.form_slices else logits


class Labeller(Protocol):
    max_options: int

    def __call__(self, question_type: QuestionType, keys: tuple[str, ...]) -> Labels: ...


class FixedLabels:
    """The same list of labels for every question, assigned to the options in prompt order."""

    def __init__(self, tokenizer: Tokenizer, candidates: Iterable[str], *, all_required: bool) -> None:
        tokens = {text: tokenizer.tokenize(text, parse_special=False) for text in candidates}
        token_ids_by_label = {text: ord(token) for text, token in tokens.items() if len(token) == 1}
        if not token_ids_by_label or (all_required and len(set(token_ids_by_label.values())) < len(tokens)):
            raise ModelError("the file's labels are missing, or are not distinct single tokens")
        self._texts, self._token_ids = tuple(token_ids_by_label), tuple(token_ids_by_label.values())
        self.max_options = min(len(token_ids_by_label), _MAX_OPTIONS)

    def __call__(self, question_type: QuestionType, keys: tuple[str, ...]) -> Labels:
        count = len(keys)
        return Labels(self._texts[:count], self._token_ids[:count])


def create_letter_labeller(model: ModelFile) -> Labeller:
    return FixedLabels(model.tokenizer, ascii_uppercase + ascii_lowercase, all_required=True)


def create_code_labeller(model: ModelFile) -> Labeller:
    """Use the codes from A to Z and AA to ZZ that are a single token in the model's vocabulary."""
    return FixedLabels(model.tokenizer, _LETTER_CODES, all_required=False)


def create_file_labeller(model: ModelFile) -> Labeller:
    return FixedLabels(model.tokenizer, model.get_option_labels(), all_required=True)


class D1Labels:
    """A noul's labels are yes and no, and a score's are digits.

    A choice uses its keys if all are single letters, otherwise A to Z, or `extended_codes` above 26 options.
    """

    max_options = _MAX_OPTIONS

    def __init__(self, model: ModelFile, extended_codes: Sequence[str]) -> None:
        self._tokenizer = model.tokenizer
        self._extended_codes = tuple(extended_codes)
        self._get_word_labels = lru_cache(maxsize=None)(self._create_word_labels)
        self._get_code_labels = lru_cache(maxsize=512)(self._create_code_labels)

    def __call__(self, question_type: QuestionType, keys: tuple[str, ...]) -> Labels:
        if question_type != "choice":
            return self._get_word_labels(keys)
        if all(len(key) == 1 and key in ascii_letters for key in keys):
            return self._get_code_labels(keys)
        return self._get_code_labels(
            (_LETTER_CODES if len(keys) <= len(ascii_uppercase) else self._extended_codes)[: len(keys)]
        )

    def _create_word_labels(self, keys: tuple[str, ...]) -> Labels:
        forms = [self._find_single_token_ids(*_NOUL_FORMS.get(key, (key,))) for key in keys]
        if not all(forms):
            raise ModelError(f"the vocabulary has no single token for one of the labels {', '.join(keys)}")
        return Labels.from_forms(keys, forms)

    def _create_code_labels(self, requested_codes: tuple[str, ...]) -> Labels:
        codes_by_token_id: dict[int, str] = {}
        fallback_codes = iter(_FALLBACK_CODES)
        for requested_code in requested_codes:
            for code in chain([requested_code], fallback_codes):
                token_ids = self._find_single_token_ids(code)
                if token_ids and token_ids[0] not in codes_by_token_id:
                    codes_by_token_id[token_ids[0]] = code
                    break
            else:
                raise UnsupportedInputError(
                    "too_long", f"this model has labels for only {len(codes_by_token_id)} options; send fewer"
                )
        return Labels.from_forms(
            codes_by_token_id.values(),
            [self._find_single_token_ids(code, f" {code}") for code in codes_by_token_id.values()],
        )

    def _find_single_token_ids(self, *forms: str) -> list[int]:
        tokenized_forms = (self._tokenizer.tokenize(form, parse_special=False) for form in forms)
        return [ord(tokens) for tokens in tokenized_forms if len(tokens) == 1]


def create_d1_letter_labeller(model: ModelFile) -> Labeller:
    return D1Labels(model, _LETTER_CODES)


def create_d1_labeller(model: ModelFile) -> Labeller:
    return D1Labels(model, _NUMBER_CODES)
