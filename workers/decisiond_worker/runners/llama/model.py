"""A GGUF file's weights and metadata."""

import ctypes
import os
from collections.abc import Mapping
from itertools import count, takewhile

import llama_cpp

from decisiond_worker.errors import ModelError
from decisiond_worker.runners.llama import library
from decisiond_worker.runners.llama.tokenizer import LlamaTokenizer

_METADATA_BYTES = 4096
_ALL_LAYERS = -1
_get_decision_label = library.bind_function(
    "_Z26llama_model_decision_labelPK11llama_modelj", ctypes.c_char_p, ctypes.c_void_p, ctypes.c_uint32
)


class LlamaModel:
    def __init__(self, path: str, gpu: bool, *, loads_weights: bool = True) -> None:
        """Without `loads_weights` the file is still validated, and serves the tokenizer and the media encoders."""
        if gpu and not library.has_gpu():
            raise ModelError(
                "this worker is assigned a GPU, but llama.cpp finds none: it was built without CUDA, or the driver "
                'is not usable. Reinstall it with CMAKE_ARGS="-DGGML_CUDA=on" as the README shows, or set '
                "`devices: [cpu]`"
            )
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = _ALL_LAYERS if gpu else 0
        if not loads_weights:
            params.no_alloc, params.load_mode = True, llama_cpp.LLAMA_LOAD_MODE_NONE
        handle = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if handle is None:
            raise ModelError(f"llama.cpp cannot load {path}: {library.get_recent_errors()}")
        vocabulary = llama_cpp.llama_model_get_vocab(handle)
        if vocabulary is None:
            raise ModelError(f"{path} has no vocabulary")

        self.handle = handle
        self.on_gpu = gpu
        self.tokenizer = LlamaTokenizer(vocabulary)
        self.metadata: Mapping[str, str] = dict(
            map(self._read_metadata_entry, range(llama_cpp.llama_model_meta_count(handle)))
        )
        self.declared_context = llama_cpp.llama_model_n_ctx_train(handle)
        self.has_encoder = llama_cpp.llama_model_has_encoder(handle)
        self.has_recurrent_state = llama_cpp.llama_model_is_recurrent(handle) or llama_cpp.llama_model_is_hybrid(handle)
        self.has_sliding_window = llama_cpp.llama_model_n_swa(handle) > 0
        start = llama_cpp.llama_model_decoder_start_token(handle)
        self.decoder_start = chr(start) if start >= 0 else self.tokenizer.bos

    def get_template(self, name: str | None) -> str | None:
        source = llama_cpp.llama_model_chat_template(self.handle, name.encode() if name else None)
        return source.decode(errors="replace") if source else None

    def get_option_labels(self) -> list[str]:
        labels = takewhile(bool, (_get_decision_label(self.handle, index) for index in count()))
        return [label.decode(errors="replace") for label in labels]

    def _read_metadata_entry(self, index: int) -> tuple[str, str]:
        key, value = ctypes.create_string_buffer(_METADATA_BYTES), ctypes.create_string_buffer(_METADATA_BYTES)
        llama_cpp.llama_model_meta_key_by_index(self.handle, index, key, _METADATA_BYTES)
        llama_cpp.llama_model_meta_val_str_by_index(self.handle, index, value, _METADATA_BYTES)
        return key.value.decode(errors="replace"), value.value.decode(errors="replace")
