"""Process-wide state of llama.cpp: its backends and its log."""

import ctypes
from collections import deque
from collections.abc import Callable
from typing import Any

import llama_cpp
from llama_cpp import mtmd_cpp

_ERROR_LEVEL = 4
_recent_errors: deque[str] = deque(maxlen=3)


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _record_log_message(level: int, text: bytes, _: ctypes.c_void_p) -> None:
    if level == _ERROR_LEVEL:
        _recent_errors.append(text.decode(errors="replace").strip())


def initialize_backends() -> None:
    llama_cpp.llama_log_set(_record_log_message, ctypes.c_void_p())
    mtmd_cpp.mtmd_helper_log_set(_record_log_message, ctypes.c_void_p())
    llama_cpp.llama_backend_init()


def bind_function(name: str, result: type[Any] | None, *arguments: type[Any]) -> Callable[..., Any]:
    """Bind a function that llama-cpp-python lacks: one of ggml's, or one exported only under its C++ name."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, llama_cpp.llama_cpp._lib))


def has_gpu() -> bool:
    return bool(llama_cpp.llama_supports_gpu_offload())


def has_cpu_feature(name: str) -> bool:
    """Return whether this build of llama.cpp uses the instruction set, such as "avx512_bf16"."""
    return bool(bind_function(f"ggml_cpu_has_{name}", ctypes.c_int)())


def get_recent_errors() -> str:
    return "; ".join(_recent_errors) or "llama.cpp gave no reason"
