"""`parameters.extra` of `model-settings.json`, typed."""

import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from mlserver_llm.backends import catalog
from mlserver_llm.checkpoint import locate
from mlserver_llm.contract import EngineConfig, Speculation
from mlserver_llm.errors import LoadError, either, suggest
from mlserver_llm.validation import Number, Whole, describe

logger = logging.getLogger("mlserver.llm")

_SPELLINGS = {
    "fp32": "float32",
    "float": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "gpu": "cuda",
}
# The value at which each of these asks for nothing, also when it is spelt as a word.
_NEUTRAL = {
    "quantization_mode": None,
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "speculative": None,
    "python": None,
    "url": None,
}
# `from_pretrained` keywords that are settings here, or that concern only the download.
_LOAD_KWARGS_SETTINGS = {
    "dtype": "dtype",
    "torch_dtype": "dtype",
    "revision": "revision",
    "trust_remote_code": "trust_remote_code",
}
_HUB_KWARGS = ("token", "cache_dir", "local_files_only")


def _respell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    word = value.strip().lower().removeprefix("torch.")
    return _SPELLINGS.get(word, word)


_Word = BeforeValidator(_respell)
Count = Annotated[Whole, Field(ge=1)]
Seconds = Annotated[Number, Field(gt=0)]
ModelType = Annotated[Literal["chat.completions", "completions"], _Word]


class _Section(BaseModel):
    # Unknown keys are kept, to be reported with a suggestion.
    model_config = ConfigDict(extra="allow", protected_namespaces=(), coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None}


class Speculative(_Section):
    method: Annotated[Literal["ngram", "draft"], _Word]
    model: str | None = None
    num_tokens: Annotated[Count, Field(le=64)] = 4

    @model_validator(mode="after")
    def _model_only_for_draft(self) -> "Speculative":
        if (self.method == "draft") != bool(self.model):
            raise ValueError("the method 'draft' needs a `model`, and 'ngram' takes none")
        return self


class ModelSettings(_Section):
    model: str | None = None
    tokenizer: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    device: Annotated[str, _Word] = "auto"
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], _Word] = "auto"
    quantization: Annotated[str | None, _Word] = None
    quantization_mode: Annotated[Literal["wf6af16"] | None, _Word] = None
    kv_cache_dtype: Annotated[Literal["auto", "int8", "k8v4", "int4", "fp8"], _Word] = "auto"
    runner: Annotated[Literal["auto", "tuned", "hooked", "generate"], _Word] = "auto"
    threads: Annotated[Count, Field(le=1024)] | None = None
    max_model_len: Annotated[Whole, Field(ge=2)] | None = None
    max_tokens: Whole = -1
    max_num_seqs: Count | None = None
    max_num_batched_tokens: Count | None = None
    enable_prefix_caching: bool | None = None
    gpu_memory_utilization: Annotated[Number, Field(gt=0, le=1)] | None = None
    tensor_parallel_size: Annotated[Count, Field(le=256)] = 1
    pipeline_parallel_size: Annotated[Count, Field(le=256)] = 1
    speculative: Speculative | None = None
    python: str | None = None
    url: str | None = None
    load_kwargs: dict[str, Any] = {}
    default_generate_kwargs: dict[str, Any] = {}
    max_queue: Annotated[Whole, Field(ge=0)] = 1024
    request_timeout_s: Seconds = 600
    load_timeout_s: Seconds = 3600

    @model_validator(mode="before")
    @classmethod
    def _drop_and_lift(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = dict(values)
        for key, neutral in _NEUTRAL.items():
            if _respell(values.get(key)) in (None, neutral, str(neutral).lower()):
                values.pop(key, None)
        if isinstance(values.get("load_kwargs"), dict):
            values["load_kwargs"] = load_kwargs = dict(values["load_kwargs"])
            for keyword, key in _LOAD_KWARGS_SETTINGS.items():
                given, stated = load_kwargs.pop(keyword, None), values.get(key)
                if stated in (None, "auto"):
                    values[key] = stated if given is None else given
                elif given not in (None, "auto") and _respell(given) != _respell(stated):
                    raise ValueError(f"`{key}` and `load_kwargs.{keyword}` disagree; remove one")
            values = {key: value for key, value in values.items() if value is not None}
        return values

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
            raise ValueError("Input should be 'auto', 'cpu', 'cuda' or 'cuda:N'")
        return device

    @field_validator("url")
    @classmethod
    def _base_url(cls, url: str) -> str:
        parts = urlsplit(url := url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("Input should be a URL such as 'http://127.0.0.1:8000'")
        # The URL shows in logs and errors.
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("Input should have no user or query; a key goes in the environment")
        return url.rstrip("/").removesuffix("/v1/completions").removesuffix("/v1")

    @field_validator("quantization")
    @classmethod
    def _words_for_none(cls, name: str) -> str | None:
        return None if name in ("", "none", "auto") else name

    @field_validator("max_tokens")
    @classmethod
    def _usable_capacity(cls, tokens: int) -> int:
        if tokens != -1 and tokens < 2:
            raise ValueError("Input should be the KV cache's capacity in tokens, or -1")
        return tokens


class PromptOptions(_Section):
    uri: str
    tokens: dict[str, str] = {}
    type: Annotated[Literal["jinja"], _Word] = "jinja"


class PromptUtils(_Section):
    prompt_options: PromptOptions | None = None
    model_type: ModelType | None = None
    tensor_name_outputs: Any = None
    """Accepted and unused, as in Seldon's runtime."""


class Config(_Section):
    model_type: ModelType = "chat.completions"
    model_settings: ModelSettings = ModelSettings()
    prompt_utils: PromptUtils | None = None


class Extra(_Section):
    backend: Annotated[str, _Word] = "transformers"
    config: Config = Config()
    prompt_utils: PromptUtils | None = None

    @model_validator(mode="before")
    @classmethod
    def _known_backend(cls, values: Any) -> Any:
        # First, since another backend's keys would otherwise be blamed.
        backend, known = _respell(values.get("backend") or "transformers"), list(catalog.BACKENDS)
        if backend not in known:
            raise LoadError(f"There is no backend {backend!r}; set `backend` to {either(known)}.")
        return values


class Settings:
    """One model's settings, checked, with paths resolved against the settings file's folder."""

    def __init__(
        self, extra: dict[str, Any], folder: Path, uri: str | None = None, strict: bool = True
    ) -> None:
        try:
            parsed = Extra.model_validate(extra)
        except ValidationError as error:
            raise LoadError(f"Wrong setting {describe(error)}") from None
        for problem in _unknown_keys(parsed):
            if strict:
                raise LoadError(problem)
            logger.warning("%s It is ignored.", problem)

        self.values = values = parsed.config.model_settings
        catalog.screen(parsed.backend, values.model_dump(exclude_defaults=True))
        self.engine = _engine_config(parsed.backend, values, folder, uri)

        both = parsed.config.prompt_utils, parsed.prompt_utils
        if all(both) and both[0] != both[1]:
            raise LoadError("`prompt_utils` is in both `extra` and `extra.config`; remove one.")
        prompt_utils = parsed.config.prompt_utils or parsed.prompt_utils or PromptUtils()
        self.chats = (prompt_utils.model_type or parsed.config.model_type) == "chat.completions"
        options = prompt_utils.prompt_options
        self.template = _read_template(folder, options.uri) if options else None
        self.template_tokens = options.tokens if options else {}


def _engine_config(
    backend: str, values: ModelSettings, folder: Path, uri: str | None
) -> EngineConfig:
    load_kwargs = dict(values.load_kwargs)
    hub_kwargs = {key: load_kwargs.pop(key) for key in _HUB_KWARGS if key in load_kwargs}
    model = values.model or uri or "."
    # With a `tokenizer`, a remote `model` is only a name, perhaps a path on the other machine.
    if not (backend == "remote" and values.tokenizer):
        model = locate(model, folder, "`model`")
    speculation = None
    if asked := values.speculative:
        draft = asked.model and locate(asked.model, folder, "`speculative.model`")
        speculation = Speculation(asked.method, asked.num_tokens, draft or None)
    fields: dict[str, Any] = values.model_dump(include=set(EngineConfig.__dataclass_fields__)) | {
        "backend": backend,
        "model": model,
        "tokenizer": locate(values.tokenizer, folder, "`tokenizer`") if values.tokenizer else None,
        "kv_tokens": None if values.max_tokens == -1 else values.max_tokens,
        "speculative": speculation,
        "python": _find_interpreter(values.python, folder) if values.python else None,
        "hub_kwargs": hub_kwargs,
        "load_kwargs": load_kwargs,
    }
    return EngineConfig(**fields)


def _find_interpreter(name: str, folder: Path) -> str:
    name = os.path.expanduser(name.strip())  # noqa: PTH111 (Path's raises for an unknown user)
    path = (folder / name).absolute()
    # Links stay as they are: a virtual environment's interpreter is one.
    found = shutil.which(path / "bin/python" if path.is_dir() else path if "/" in name else name)
    if found is None:
        raise LoadError(f"`python` is {name!r}, which is no program; name an interpreter's path.")
    return str(found)


def _unknown_keys(section: _Section, path: str = "extra") -> Iterator[str]:
    fields = type(section).model_fields
    for key in section.model_extra or ():
        if key in ModelSettings.model_fields:
            yield f"`{key}` is in `{path}`, but belongs in `extra.config.model_settings`."
        elif key in Config.model_fields:
            yield f"`{key}` is in `{path}`, but belongs in `extra.config`."
        # Seldon Core 2 adds strings of its own at the top level.
        elif path != "extra" or not isinstance(getattr(section, key), str):
            yield f"Unknown setting `{key}` in `{path}`{suggest(key, fields)}"
    for name in fields:
        if isinstance(child := getattr(section, name), _Section):
            yield from _unknown_keys(child, f"{path}.{name}")


def _read_template(folder: Path, uri: str) -> str:
    path = folder / os.path.expanduser(uri)  # noqa: PTH111 (Path's raises for an unknown user)
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise LoadError(
            f"`prompt_options.uri` must name a UTF-8 template file, but {path} can't be read "
            f"({error})."
        ) from None
