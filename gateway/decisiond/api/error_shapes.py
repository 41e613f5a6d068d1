"""An error as each dialect's clients expect it: a status and a body."""

from collections.abc import Callable
from typing import Any

from typing_extensions import TypedDict

from decisiond.errors import GatewayError, InvalidRequest

ErrorShape = Callable[[GatewayError], tuple[int, dict[str, object]]]

_BAD_REQUEST = 400


class SystemOneFault(TypedDict):
    loc: list[str | int]
    msg: str
    type: str


class SystemOneCause(TypedDict):
    error_type: str
    message: str


class SystemOneError(TypedDict):
    """An invalid body gets a list of faults, and any other error its cause."""

    detail: list[SystemOneFault] | SystemOneCause


class OpenAICause(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class OpenAIError(TypedDict):
    error: OpenAICause


class LlamaCause(TypedDict):
    code: int
    message: str
    type: str


class LlamaError(TypedDict):
    error: LlamaCause


def systemone_error(error: GatewayError) -> tuple[int, dict[str, object]]:
    if isinstance(error, InvalidRequest):
        faults = [{"loc": ["body", *each.location], "msg": each.message, "type": each.code} for each in error.faults]
        return error.status, {"detail": faults}
    return error.status, {"detail": {"error_type": error.error_type, "message": str(error)}}


def openai_error(error: GatewayError) -> tuple[int, dict[str, object]]:
    if isinstance(error, InvalidRequest):
        fault = error.faults[0]
        fields = {"type": "invalid_request_error", "param": _path(fault.location) or None, "code": fault.code}
        return _BAD_REQUEST, {"error": {"message": _located(error), **fields}}
    fields = {"type": error.error_type, "param": None, "code": error.error_type}
    return error.status, {"error": {"message": str(error), **fields}}


def llama_error(error: GatewayError) -> tuple[int, dict[str, object]]:
    if isinstance(error, InvalidRequest):
        fields = {"code": _BAD_REQUEST, "message": _located(error), "type": "invalid_request_error"}
        return _BAD_REQUEST, {"error": fields}
    return error.status, {"error": {"code": error.status, "message": str(error), "type": error.error_type}}


BODY_TYPES: dict[ErrorShape, Any] = {
    systemone_error: SystemOneError,
    openai_error: OpenAIError,
    llama_error: LlamaError,
}


def _located(error: InvalidRequest) -> str:
    return "; ".join(f"{_path(each.location)}: {each.message}".removeprefix(": ") for each in error.faults)


def _path(location: tuple[str | int, ...]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).removeprefix(".")
