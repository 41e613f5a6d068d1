"""A model's tokenizer. Safe to call from any thread, also while a batch runs."""

import ctypes
from collections.abc import Sequence

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from decisiond_worker.tokens import Tokens, from_array

_MAX_TOKEN_BYTES = 1024


class LlamaTokenizer:
    def __init__(self, handle: llama_cpp.llama_vocab_p) -> None:
        self._handle = handle
        self._token_bytes: dict[Tokens, bytes] = {}
        self.size = llama_cpp.llama_vocab_n_tokens(handle)
        self.bos = _convert_optional_token(llama_cpp.llama_vocab_bos(handle))
        self.eos = _convert_optional_token(llama_cpp.llama_vocab_eos(handle))
        self.end_of_turn = _convert_optional_token(llama_cpp.llama_vocab_eot(handle))
        self.mask = _convert_optional_token(llama_cpp.llama_vocab_mask(handle))
        self.separator = _convert_optional_token(llama_cpp.llama_vocab_sep(handle))
        self.adds_bos = llama_cpp.llama_vocab_get_add_bos(handle)

        attributes = np.array([llama_cpp.llama_vocab_get_attr(handle, token) for token in range(self.size)])
        unknown, control = llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN, llama_cpp.LLAMA_TOKEN_ATTR_CONTROL
        self.unknown_tokens = from_array(np.flatnonzero(attributes & unknown).astype(np.int32))
        self.special_tokens = from_array(np.flatnonzero(attributes & (unknown | control)).astype(np.int32))
        candidates = self.special_tokens + self.eos + self.end_of_turn
        self.stop_tokens = "".join(token for token in candidates if llama_cpp.llama_vocab_is_eog(handle, ord(token)))
        self.special_token_strings = self._get_token_strings(attributes & (unknown | control))
        self.user_defined_token_strings = self._get_token_strings(attributes & llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED)

    def tokenize(self, text: str, *, parse_special: bool) -> Tokens:
        data = text.encode()
        capacity = len(data) + 8
        while True:
            ids = np.empty(capacity, np.int32)
            pointer = ids.ctypes.data_as(llama_cpp.llama_token_p)
            count = llama_cpp.llama_tokenize(self._handle, data, len(data), pointer, capacity, False, parse_special)
            if count >= 0:
                return from_array(ids[:count])
            # Normalization can turn one character into many.
            capacity = -count

    def decode_token(self, token: Tokens) -> bytes:
        piece = self._token_bytes.get(token)
        if piece is None:
            buffer = ctypes.create_string_buffer(_MAX_TOKEN_BYTES)
            length = llama_cpp.llama_token_to_piece(self._handle, ord(token), buffer, _MAX_TOKEN_BYTES, 0, True)
            piece = self._token_bytes[token] = buffer.raw[: max(length, 0)]
        return piece

    def _get_token_strings(self, mask: NDArray[np.int64]) -> Sequence[str]:
        texts = (llama_cpp.llama_vocab_get_text(self._handle, int(token)) for token in np.flatnonzero(mask))
        return [text.decode(errors="replace") for text in texts]


def _convert_optional_token(token: int) -> Tokens:
    return chr(token) if token >= 0 else ""
