"""What a configuration may say. Each validator's message gives the remedy."""

import datetime
import json
import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationInfo,
    field_validator,
)

from decisiond.questions import Choice, Content, HostedType, Noul, WireQuestion
from decisiond.sources.names import DEMO_SOURCES, SOURCE_FORMS, looks_like_file, parse_hub_source
from decisiond_worker.protocol.messages import Precision, Runtime
from decisiond_worker.protocol.types import MediaKind

MIN_CONTEXT = 64


def _as_text(value: object) -> object:
    return json.dumps(value) if isinstance(value, bool | int | float) else value


def _require_name(name: str) -> str:
    if not name or not name.isprintable() or name != name.strip():
        raise ValueError("the name is blank, padded or unprintable; use plain text such as d1")
    return name


def _require_variable(variable: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
        raise ValueError("not the name of an environment variable; put the key in one, and write its name here")
    return variable


def _parse_device(device: object) -> object:
    text = str(device)
    if text != "cpu" and not text.isdecimal():
        raise ValueError("not a device; write cpu, or a GPU's number counted from 0")
    return text if text == "cpu" else int(text)


Text = Annotated[str, BeforeValidator(_as_text)]
Name = Annotated[str, AfterValidator(_require_name)]
Device = Annotated[int | Literal["cpu"], BeforeValidator(_parse_device)]
Count = Annotated[int, Field(ge=1)]
Tokens = Annotated[int, Field(ge=MIN_CONTEXT)]
Seconds = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Usd = Annotated[float, Field(ge=0, le=10**9)]
Size = Annotated[ByteSize, Field(ge=0)]
Variable = Annotated[str, AfterValidator(_require_variable)]
Provider = Literal["liquid", "typesafe", "systemone", "decisiond"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)

    @field_validator("*", mode="before")
    @classmethod
    def _read_scalars_from_text(cls, value: object) -> object:
        """The field's type decides what a scalar means: `default: 1` is a name, and `port: true` is no number."""
        return _as_text(value)


class QueueConfig(Section):
    max_requests: Count = 4096
    max_tokens: Count = 2_000_000
    max_bytes: Count = 256 * 2**20


class KnownAnswer(Section):
    state: Content
    question: WireQuestion
    expect: bool | int | str
    min_probability: Annotated[float, Field(ge=0, le=1)] = 0.5

    @field_validator("expect", mode="plain")
    @classmethod
    def _answers_the_question(cls, expect: object, info: ValidationInfo) -> object:
        question = info.data.get("question")
        if question is None:
            return expect
        key, keys = _as_text(expect), list(question.options())
        if not isinstance(key, str) or key not in keys:
            raise ValueError(f"not an answer to this {question.type} question; write one of {', '.join(keys)}")
        if isinstance(question, Noul):
            return key == "true"
        return key if isinstance(question, Choice) else int(key)

    @property
    def expected_key(self) -> str:
        return str(_as_text(self.expect))


class ModelConfig(Section):
    source: str
    revision: Annotated[str, Field(min_length=1)] | None = None
    projector: Annotated[str, Field(min_length=1)] | None = None
    devices: Annotated[list[Device], Field(min_length=1)] | None = None
    threads: Count | None = None
    context: Tokens | None = None
    cache_tokens: Tokens | None = None
    truncate: bool = False
    description: str | None = None
    release_date: datetime.date | None = None
    queue: QueueConfig = Field(default_factory=QueueConfig)
    stuck_after_s: Seconds = 60
    probe_interval_s: Seconds = 60
    known_answers: list[KnownAnswer] = Field(default_factory=list)
    load: Literal["at_start", "on_demand"] = "at_start"
    idle_unload_s: Seconds = 600
    memory: Size | None = None
    widen: bool | None = None
    runtime: Literal["auto", Runtime] = "auto"
    precision: Precision | None = None

    @property
    def requested_runtime(self) -> Literal["auto", Runtime]:
        """Only the PyTorch runner has a precision, so setting one selects it."""
        return "torch" if self.precision else self.runtime

    @field_validator("source")
    @classmethod
    def _is_a_source(cls, source: str) -> str:
        if source not in DEMO_SOURCES and not looks_like_file(source) and not parse_hub_source(source):
            raise ValueError(f"neither a file nor a repository; write {SOURCE_FORMS}")
        return source

    @field_validator("revision")
    @classmethod
    def _pins_a_hub_source(cls, revision: str | None, info: ValidationInfo) -> str | None:
        if revision and "source" in info.data and not parse_hub_source(info.data["source"]):
            raise ValueError("only a hub source has revisions; remove this key")
        return revision

    @field_validator("devices")
    @classmethod
    def _names_each_gpu_once(cls, devices: list[Device] | None) -> list[Device] | None:
        gpus = [device for device in devices or () if device != "cpu"]
        if len(set(gpus)) < len(gpus):
            raise ValueError("a GPU is repeated; name each once (only cpu may repeat)")
        return devices

    @field_validator("cache_tokens")
    @classmethod
    def _holds_a_prompt(cls, cache_tokens: int | None, info: ValidationInfo) -> int | None:
        context = info.data.get("context")
        if cache_tokens and context and cache_tokens < context:
            raise ValueError(f"less than the context; raise it to {context} or more, or lower the context")
        return cache_tokens

    @field_validator("precision")
    @classmethod
    def _validate_precision(cls, precision: Precision | None, info: ValidationInfo) -> Precision | None:
        if precision and info.data.get("runtime") == "llama.cpp":
            raise ValueError("only the PyTorch runner has this setting; remove it, or set `runtime` to torch or auto")
        return precision


class HostedConfig(Section):
    provider: Provider
    model: Annotated[str, Field(min_length=1)] | None = None
    api_key_env: Variable | None = None
    base_url: str | None = None
    local: bool = False
    usd_per_million_tokens: Usd | None = None
    input_modalities: list[Literal["text"] | MediaKind] | None = None
    question_types: list[HostedType] | None = None
    timeout_s: Seconds = 60
    fall_back_after_s: Seconds | None = None
    description: str | None = None
    release_date: datetime.date | None = None

    @property
    def is_own(self) -> bool:
        return self.local or self.provider == "decisiond"

    @field_validator("base_url")
    @classmethod
    def _is_a_base_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if (
            parts.scheme not in ("http", "https")
            or not parts.hostname
            or parts.query
            or parts.fragment
            or parts.port == 0
        ):
            raise ValueError("not a base URL; write one such as https://example.com/decisions")
        if parts.username or parts.password:
            raise ValueError("holds credentials; name the key with api_key_env instead")
        if parts.path.rstrip("/").endswith(("/v1", "/v1/systemone")):
            raise ValueError("/v1/systemone is added to it; remove that part")
        return url.rstrip("/")


def _local_or_hosted(model: object) -> ModelConfig | HostedConfig:
    is_hosted = isinstance(model, HostedConfig) or (isinstance(model, dict) and "provider" in model)
    return HostedConfig.model_validate(model) if is_hosted else ModelConfig.model_validate(model)


class Escalation(Section):
    below_confidence: Share
    to: str


class Sample(Section):
    to: str
    share: Share


class RouteConfig(Section):
    targets: Annotated[list[Text], Field(min_length=1)]
    escalate: Escalation | None = None
    canary: Sample | None = None
    shadow: Sample | None = None
    timeout_s: Seconds | None = None
    description: str | None = None

    @property
    def models(self) -> list[str]:
        return [*self.targets, *(each.to for each in (self.escalate, self.canary, self.shadow) if each)]


class Budget(Section):
    usd: Usd
    per: Literal["day", "month", "ever"] = "month"


class TenantConfig(Section):
    api_key_env: Variable
    weight: Annotated[float, Field(ge=0.001, le=1000)] = 1
    models: list[Text] | None = None
    local_only: bool = False
    front: bool = False
    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
    budget: Budget | None = None


class AnswerCacheConfig(Section):
    max_bytes: Size = ByteSize(64 * 2**20)
    remote_ttl_s: Annotated[float, Field(ge=0)] = 60


class StoreConfig(Section):
    url: str | None = None
    password_env: Variable | None = None
    file: str | None = None

    @field_validator("url")
    @classmethod
    def _is_a_store(cls, url: str | None) -> str | None:
        if url is not None and urlsplit(url).scheme not in ("redis", "rediss"):
            raise ValueError("not a Redis or Valkey URL; write one such as redis://valkey:6379/0, or rediss:// for TLS")
        return url


class Config(Section):
    models: Annotated[
        dict[Name, Annotated[ModelConfig | HostedConfig, PlainValidator(_local_or_hosted)]], Field(min_length=1)
    ]
    routes: dict[Name, RouteConfig] = Field(default_factory=dict)
    default: str | None = None
    tenants: dict[Name, TenantConfig] = Field(default_factory=dict)
    memory_budget: dict[Device, Size] = Field(default_factory=dict)
    answer_cache: AnswerCacheConfig = Field(default_factory=AnswerCacheConfig)
    store: StoreConfig = Field(default_factory=StoreConfig)
    auth: Literal["keys", "none"] = "keys"
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8080
    log_format: Literal["text", "json"] = "text"
    request_timeout_s: Seconds = 120

    @property
    def local_models(self) -> dict[str, ModelConfig]:
        return {name: model for name, model in self.models.items() if isinstance(model, ModelConfig)}

    @property
    def hosted_models(self) -> dict[str, HostedConfig]:
        return {name: model for name, model in self.models.items() if isinstance(model, HostedConfig)}

    @field_validator("default")
    @classmethod
    def _names_a_model(cls, default: str | None, info: ValidationInfo) -> str | None:
        # One faulty model keeps them all out of `info.data`, so a caller may pass their names as context.
        names = (info.context or {}).get("names") or [*info.data.get("models", ()), *info.data.get("routes", ())]
        if default is not None and names and default not in names:
            raise ValueError(f"names no model; write one of {', '.join(names)}")
        return default

    @field_validator("auth")
    @classmethod
    def _agrees_with_tenants(cls, auth: str, info: ValidationInfo) -> str:
        if auth == "none" and info.data.get("tenants"):
            raise ValueError("none would ignore the tenants' keys; remove either this key or tenants")
        return auth
