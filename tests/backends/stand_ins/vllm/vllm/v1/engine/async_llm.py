import asyncio
import os

import stand_in
from vllm.config import ModelConfig, ParallelConfig, SchedulerConfig, VllmConfig
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.exceptions import EngineDeadError, EngineGenerateError

_FATAL = 257


class AsyncLLM:
    @classmethod
    def from_engine_args(cls, engine_args, stat_loggers=None):
        assert os.environ["VLLM_WORKER_MULTIPROC_METHOD"] == "spawn"
        stand_in.record("AsyncLLM", vars(engine_args))
        if (engine_args.max_model_len or 1) < 1:
            raise ValueError("max_model_len must be positive")
        self, model = cls(), stand_in.load(engine_args.model)
        context = engine_args.max_model_len or model.config.max_position_embeddings
        self.vllm_config = VllmConfig(
            ModelConfig(context, "float32", engine_args.quantization, model.config.vocab_size),
            SchedulerConfig(engine_args.max_num_seqs),
            engine_args.speculative_config,
            ParallelConfig(),
        )
        self.errored = False
        self._eos = model.config.eos_token_id
        self._scheduler = stand_in.Scheduler(model, engine_args.max_num_seqs)
        return self

    async def generate(self, prompt, sampling_params, request_id):
        stand_in.record("generate", vars(sampling_params))
        assert sampling_params.output_kind is RequestOutputKind.DELTA
        assert isinstance(request_id, str)
        self.errored |= _FATAL in prompt["prompt_token_ids"]
        if self.errored:
            raise EngineDeadError
        outputs = asyncio.Queue()
        work = self._run(prompt["prompt_token_ids"], sampling_params, outputs)
        task = self._scheduler.start(work)
        try:
            while not isinstance(output := await outputs.get(), Exception):
                yield output
                if output.finished:
                    return
            raise EngineGenerateError from output
        except (asyncio.CancelledError, GeneratorExit):
            task.cancel()
            raise

    def shutdown(self):
        pass

    async def _run(self, prompt, params, outputs):
        stops = [*params.stop_token_ids, *([] if params.ignore_eos else [self._eos])]
        tokens = self._scheduler.tokens(
            prompt,
            params.max_tokens,
            vars(params),
            stops,
            params.logit_bias,
            params.structured_outputs,
        )
        count, held = 0, []
        try:
            async for token, logprobs in tokens:
                count += 1
                if count == 1:
                    scored = params.prompt_logprobs is not None and [
                        None,
                        *map(_entry, prompt[1:], logprobs, [params.prompt_logprobs] * len(prompt)),
                    ]
                    outputs.put_nowait(
                        RequestOutput([CompletionOutput([], None, None)], False, scored)
                    )
                held.append((token, _entry(token, logprobs[-1], params.logprobs or 0)))
                reason = (
                    "stop" if token in stops else "length" if count == params.max_tokens else None
                )
                # Outputs merge when their reader is late.
                if reason or count % 3:
                    ids, entries = map(list, zip(*held, strict=True))
                    reply = CompletionOutput(
                        ids, None if params.logprobs is None else entries, reason
                    )
                    outputs.put_nowait(RequestOutput([reply], bool(reason), None))
                    held = []
        except RuntimeError as error:
            outputs.put_nowait(error)


def _entry(token, logprobs, count):
    """The chosen token first, whatever its rank."""
    ids = [token, *logprobs.topk(count).indices.tolist()]
    return {one: Logprob(float(logprobs[one])) for one in ids}
