"""What a request may hold, and the errors that it may get."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

_KINDS = {401: "authentication_error", 500: "server_error", 503: "server_error"}
_Count = Annotated[int, Field(ge=1, lt=2**31)]
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]
_Token = Annotated[int, Field(ge=0, strict=True)]


class ApiError(Exception):
    """An error that is sent as OpenAI's are, so that a client raises its usual exception."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, kind = status, _KINDS.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Sampling(BaseModel):
    """What both kinds of completion take. Any other setting is refused, unless it does nothing."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    # The values with which a setting that is not supported does nothing.
    neutral: ClassVar[dict[str, list[Any]]] = {
        **{name: [0] for name in ("frequency_penalty", "presence_penalty", "min_p", "min_tokens")},
        **{name: [False] for name in ("echo", "ignore_eos", "watermarking")},
        "repetition_penalty": [1],
        "logit_bias": [{}],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
    }
    # Fields that say nothing about sampling, and are ignored.
    labels: ClassVar[set[str]] = {
        *("user", "metadata", "store", "service_tier", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_retention"),
    }

    model: str | None = None
    max_tokens: _Count | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stop: _Stop | Annotated[list[_Stop], Field(max_length=64)] = []
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] | None = None
    seed: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        is_object = isinstance(given, dict)
        return {key: x for key, x in given.items() if x is not None} if is_object else given

    @model_validator(mode="after")
    def _refuse_others(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in self.labels and value not in self.neutral.get(name, ()):
                fault = f"{name} is not supported: tokens come from the model's own distribution"
                raise ApiError(400, fault, param=name, code="unsupported_parameter")
        return self

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def settings(self) -> dict[str, Any]:
        """The given `temperature`, `top_p` and `top_k`. A `top_k` below 1 means every token."""
        given = self.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True)
        return given | ({"top_k": None} if given.get("top_k", 1) < 1 else {})


class _Function(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatBody(Sampling):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"  # no call can be forced without a bias
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def offered(self) -> list[dict[str, Any]]:
        """The tools that the model is shown."""
        return [tool.model_dump() for tool in self.tools if self.tool_choice == "auto"]


class CompletionBody(Sampling):
    """The part of vLLM's `/v1/completions` that a trainer needs."""

    neutral: ClassVar[dict[str, list[Any]]] = {**Sampling.neutral, "stream": [False]}

    prompt: Annotated[str, Field(min_length=1)] | Annotated[list[_Token], Field(min_length=1)]
    max_tokens: _Count = 16
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    stop_token_ids: list[_Token] = []
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class UnloadBody(BaseModel):
    lora_name: Annotated[str, Field(min_length=1)]


class LoadBody(UnloadBody):
    lora_path: Annotated[str, Field(min_length=1)]
