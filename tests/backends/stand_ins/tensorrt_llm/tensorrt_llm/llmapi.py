import asyncio
from dataclasses import dataclass, field
from enum import Enum
from typing import ClassVar

import stand_in


class RequestError(RuntimeError):
    pass


class QuantAlgo(Enum):
    W8A16, W4A16, W4A16_AWQ, W4A16_GPTQ, FP8, INT8 = range(6)


@dataclass
class QuantConfig:
    quant_algo: QuantAlgo | None = None
    kv_cache_quant_algo: QuantAlgo | None = None


@dataclass
class KvCacheConfig:
    free_gpu_memory_fraction: float | None = None
    max_tokens: int | None = None
    max_attention_window: list | None = None
    enable_block_reuse: bool = True
    dtype: str = "auto"


@dataclass
class GuidedDecodingParams:
    json: str | None = None
    regex: str | None = None


@dataclass
class SamplingParams:
    end_id: int | None = None
    ignore_eos: bool = False
    max_tokens: int = 32
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    guided_decoding: GuidedDecodingParams | None = None
    include_stop_str_in_output: bool = False
    detokenize: bool = True


@dataclass
class BaseLlmArgs:
    model: str
    kv_cache_config: KvCacheConfig
    skip_tokenizer_init: bool = False
    tokenizer: str | None = None
    guided_decoding_backend: str | None = None
    trust_remote_code: bool = False
    dtype: str = "auto"
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    max_batch_size: int = 2048
    max_input_len: int = 1024
    max_seq_len: int | None = None
    max_num_tokens: int = 8192
    enable_chunked_prefill: bool = False


@dataclass
class TorchLlmArgs(BaseLlmArgs):
    model_fields: ClassVar = {"enable_mixed_sampler": None}
    enable_mixed_sampler: bool = False


@dataclass
class CompletionOutput:
    token_ids: list = field(default_factory=list)
    finish_reason: str | None = None


class RequestOutput:
    """Each step yields this same object, changed, and it may be several steps ahead."""

    def __init__(self):
        self.outputs, self.finished = [CompletionOutput()], False
        self._steps, self._task = asyncio.Queue(), None

    def abort(self):
        self._task.cancel()

    async def __aiter__(self):
        while not (self.finished and self._steps.empty()):
            if error := await self._steps.get():
                raise error
            yield self


class LLM:
    _shows_end_token = True

    def __init__(self, model, **kwargs):
        stand_in.record("LLM", {"model": model, **kwargs})
        self._start(model, arguments := TorchLlmArgs(model, **kwargs))
        self._samples = arguments.enable_mixed_sampler

    def generate_async(self, inputs, sampling_params, streaming=False):
        assert streaming
        if sampling_params.end_id is None:
            raise ValueError("tokenizer is required to reset end_id if it is None")
        if (
            len(inputs) > self._arguments.max_num_tokens
            and not self._arguments.enable_chunked_prefill
        ):
            raise ValueError("The prompt is longer than max_num_tokens")
        result = RequestOutput()
        result._task = self._scheduler.start(self._run(inputs, sampling_params, result))
        return result

    def shutdown(self):
        pass

    def _start(self, weights, arguments):
        assert not (arguments.guided_decoding_backend and arguments.skip_tokenizer_init)
        self._arguments = arguments
        self._scheduler = stand_in.Scheduler(stand_in.load(weights), arguments.max_batch_size)

    async def _run(self, prompt, params, result):
        greedy = not self._samples or (params.top_k is None and params.top_p is None)
        options = vars(params) | {"seed": params.seed or 0, "top_k": 1 if greedy else params.top_k}
        stops, reply = [] if params.ignore_eos else [params.end_id], result.outputs[0]
        reason = "length"
        guide = self._arguments.guided_decoding_backend and params.guided_decoding
        tokens = self._scheduler.tokens(prompt, params.max_tokens, options, stops, None, guide)
        try:
            async for token, _ in tokens:
                reason = "stop" if token in stops else reason
                if reason != "stop" or self._shows_end_token:
                    reply.token_ids.append(token)
                if len(reply.token_ids) % 3:
                    result._steps.put_nowait(None)
        except RuntimeError as error:
            result._steps.put_nowait(RequestError(str(error)))
        else:
            reply.finish_reason, result.finished = reason, True
            result._steps.put_nowait(None)
