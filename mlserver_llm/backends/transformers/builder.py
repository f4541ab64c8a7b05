"""Tries the runners in order of speed, and logs which one took the model and why."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
import transformers

from mlserver_llm import host
from mlserver_llm.backends.common import limits, process_group, tenancy
from mlserver_llm.backends.common.vendor import describe
from mlserver_llm.backends.transformers import gpu, placement, sizing
from mlserver_llm.checkpoint import Checkpoint
from mlserver_llm.contract import Capabilities, Engine, EngineConfig, Ranks
from mlserver_llm.engine.mirror import mirror
from mlserver_llm.engine.static_batch import StaticBatchEngine
from mlserver_llm.engine.stepping import PagedRunner, SteppingEngine
from mlserver_llm.errors import LoadError
from mlserver_llm.kernels.batch import BLOCK_SIZE
from mlserver_llm.kernels.native import library
from mlserver_llm.models import pretrained
from mlserver_llm.models.base import PagedModel, Unsupported
from mlserver_llm.models.tuned.config import read_config
from mlserver_llm.models.tuned.native_decoder import NativeDecoder
from mlserver_llm.models.tuned.torch_decoder import TorchDecoder
from mlserver_llm.models.tuned.weights import Weights
from mlserver_llm.weights import libraries
from mlserver_llm.weights.files import TensorFiles
from mlserver_llm.weights.plan import Plan, make_plan
from mlserver_llm.weights.source import WeightSource

logger = logging.getLogger(__name__)

# (max_num_seqs, max_num_batched_tokens). A CPU gains nothing from longer steps, and streams wait.
_STEP_LIMITS = {"cpu": (64, 256), "cuda": gpu.STEP_LIMITS}
_STATIC_BATCH_LIMITS = (16, 8192)


def build(config: EngineConfig, ranks: Ranks | None = None) -> Engine:
    builder = Builder(config, ranks)
    runners = {"tuned": builder.tuned, "hooked": builder.hooked, "generate": builder.generate}
    return builder.first_of(runners)


def check_settings_suit_tuned(config: EngineConfig, plan: Plan) -> None:
    if config.tensor_parallel_size > 1:
        raise Unsupported("`tensor_parallel_size` splits the model")
    if plan.name and not plan.is_ours:
        raise Unsupported(f"it is quantized as {plan.description}")
    if plan.load_kwargs:
        raise Unsupported(f"`load_kwargs` has {', '.join(plan.load_kwargs)}")


class Builder:
    def __init__(self, config: EngineConfig, ranks: Ranks | None) -> None:
        transformers.logging.disable_progress_bar()
        self._config, self._ranks = config, ranks
        self._device = placement.choose_device(config.device, ranks)
        size = config.tensor_parallel_size
        self._threads = max(1, (config.threads or host.usable_cpus()) // size)
        torch.set_num_threads(self._threads)
        self._torch_computes = True
        self._checkpoint = Checkpoint(config.model, config.revision, **config.hub_kwargs)
        self._model_config = pretrained.load_config(self._checkpoint, config.trust_remote_code)
        self._dtype = placement.choose_dtype(config.dtype, self._model_config, self._device)
        self._plan = plan = make_plan(
            self._checkpoint, config.quantization, config.load_kwargs, self._dtype
        )
        pretrained.check_format_is_known(self._checkpoint, plan)
        self._check_plan()
        # Checked before the weights are fetched, unless `load_kwargs` may yet change the config.
        if not plan.load_kwargs:
            self._context()
        paths = self._checkpoint.fetch_weights()
        self._move_in()
        files = TensorFiles(config.model, paths)
        if plan.is_ours and not files.shapes:
            raise LoadError(
                f"Model {config.model!r} has no model.safetensors, which {plan.description} "
                "quantization needs; use a checkpoint that has it."
            )
        libraries.check_bitsandbytes_tensors(files)
        self._source = WeightSource(files, self._dtype, self._device, plan.format, plan.bits)
        self.facts: dict[str, object] = {
            "isa": "none",
            "device": self._device,
            "dtype": str(self._dtype).removeprefix("torch."),
            "threads": self._threads,
        }
        if plan.name:
            self.facts["quantization"] = plan.name
        if config.kv_cache_dtype != "auto":
            self.facts["kv_cache_dtype"] = config.kv_cache_dtype
        if ranks and size > 1:
            self.facts["tensor_parallel_size"] = size
            process_group.join(ranks, "nccl" if self._device.type == "cuda" else "gloo")

    def first_of(self, runners: dict[str, Callable[[], Engine]], *passed_over: str) -> Engine:
        chosen = self._config.runner
        reasons = [*passed_over] if chosen == "auto" else ["chosen by `runner`"]
        for name in runners if chosen == "auto" else [chosen]:
            try:
                engine = runners[name]()
            except Unsupported as reason:
                reasons.append(f"not {name}, since {reason}")
                continue
            why = "; ".join(reasons) or "the Llama family"
            logger.info("%s (%s)", describe({"runner": name, **self.facts}), why)
            return engine
        raise LoadError(
            f"Model {self._config.model!r} needs another runner ({reasons[-1]}); set `runner` "
            "to 'auto'."
        )

    def tuned(self) -> Engine:
        kv_cache_dtype = self._config.kv_cache_dtype
        check_settings_suit_tuned(self._config, self._plan)
        decoder = read_config(self._model_config)
        weights = Weights(decoder, self._source)
        if self._device.type == "cuda":
            on_gpu, facts = gpu.tuned_decoder(self._config, decoder, weights, self._device)
            self.facts |= facts
            return self._stepping(on_gpu)
        if self._kernels is None:
            return self._stepping(TorchDecoder(decoder, weights, self._device, kv_cache_dtype))
        model = NativeDecoder(decoder, weights, self._kernels, kv_cache_dtype)
        # torch now only samples, and its idle threads would spin on the kernels' cores.
        torch.set_num_threads(1)
        self._torch_computes = False
        self.facts["isa"] = self._kernels.isa
        return self._stepping(model)

    def hooked(self) -> Engine:
        # Imported late: transformers' modelling code costs the tuned runner time and memory.
        from mlserver_llm.models.hooked import HookedModel

        model = HookedModel(self._pretrained, self._config.kv_cache_dtype)
        if self._device.type == "cuda":
            self.facts["kernels"] = model.kernels
        return self._stepping(model)

    def generate(self) -> Engine:
        from mlserver_llm.models.generate import GenerateModel

        if self._config.kv_cache_dtype != "auto":
            raise LoadError(
                f"Model {self._config.model!r} runs on the `generate` runner, whose cache can't "
                "be quantized; remove `kv_cache_dtype`."
            )
        model = GenerateModel(self._pretrained)
        seqs, budget = self._limits(*_STATIC_BATCH_LIMITS)
        context = self._context()
        context = limits.fit_context(self._config, context, self._config.kv_tokens or context)
        capabilities = self._capabilities(
            context, seqs if model.can_batch() else 1, model.continues_prompt
        )
        return StaticBatchEngine(mirror(model, self._ranks), capabilities, budget)

    def _move_in(self) -> None:
        config, size = self._config, self._config.tensor_parallel_size
        if self._device.type == "cuda":
            first = self._device.index if size == 1 else 0
            tenancy.current.move_onto_gpus(config, first, lambda: torch.cuda.mem_get_info()[0])
            return
        tenancy.current.move_onto_cpu(config, self._threads * size, yields=size == 1)
        if size == 1:
            tenancy.current.use_threads = self._use_threads

    def _use_threads(self, count: int) -> None:
        if self._torch_computes:
            torch.set_num_threads(count)
        if kernels := vars(self).get("_kernels"):  # if they were needed
            kernels.threads = count

    def _check_plan(self) -> None:
        if self._config.tensor_parallel_size > 1:
            placement.check_split(self._config, self._model_config, self._device, self._plan.name)

    @functools.cached_property
    def _kernels(self) -> library.Kernels | None:
        if self._device.type != "cpu" or (isa := _choose_isa()) is None:
            return None
        return library.Kernels(isa, self._threads)

    @functools.cached_property
    def _pretrained(self) -> Any:
        model = self._load()
        self._model_config = model.config
        return model

    def _load(self) -> Any:
        swap = None
        if self._plan.is_ours:
            if pretrained.IS_VERSION_4:
                raise LoadError(
                    f"{self._plan.description} quantization needs transformers 5 for a model that "
                    "the tuned runner doesn't take; upgrade, or name such an interpreter in "
                    "`python`."
                )
            from mlserver_llm.models.quantized.swap import LayerSwap

            swap = LayerSwap(self._source, self._kernels)
            self.facts["isa"] = self._kernels.isa if self._kernels else "none"
        return pretrained.load_model(
            self._checkpoint,
            self._model_config,
            self._dtype,
            self._device,
            self._config.trust_remote_code,
            self._plan,
            swap,
            self._config.tensor_parallel_size,
        )

    def _stepping(self, model: PagedModel) -> Engine:
        config, context = self._config, self._context()
        size = config.tensor_parallel_size
        seqs, budget = self._limits(*_STEP_LIMITS[self._device.type])
        working = None
        if self._device.type == "cuda" and size == 1:
            working = gpu.working_bytes(model, self._device, seqs, budget, context)
        room = sizing.measure_room(self._device, config.gpu_memory_utilization, size, working)
        blocks = sizing.cache_blocks(config, context, model.kv_bytes_per_token, room)
        if size > 1:
            blocks = process_group.least(blocks, self._device)
        ranks_here = size if self._device.type == "cpu" else 1
        tenancy.current.cache_bytes = blocks * BLOCK_SIZE * model.kv_bytes_per_token * ranks_here
        self.facts["kv_tokens"] = capacity = config.kv_tokens or blocks * BLOCK_SIZE
        capabilities = self._capabilities(
            limits.fit_context(config, context, capacity), min(seqs, budget)
        )
        runner = PagedRunner(
            mirror(model, self._ranks), blocks, config.enable_prefix_caching is not False
        )
        return SteppingEngine(runner, capabilities, budget)

    def _context(self) -> int:
        return limits.context_limit(self._config, pretrained.context_length(self._model_config))

    def _limits(self, seqs: int, budget: int) -> tuple[int, int]:
        seqs = self._config.max_num_seqs or seqs
        return seqs, self._config.max_num_batched_tokens or max(budget, seqs)

    def _capabilities(self, context: int, seqs: int, continues_prompt: bool = True) -> Capabilities:
        self.facts |= {"max_model_len": context, "max_num_seqs": seqs}
        vocab_size = pretrained.text_config(self._model_config).vocab_size
        return Capabilities(context, vocab_size, seqs, continues_prompt)


def _choose_isa() -> str | None:
    runnable = library.cpu_isas()
    if not runnable:
        logger.warning(
            "The CPU kernels were not built, so plain torch runs the model: it is slower, and a "
            "seeded answer may vary with the batch. Install a C++17 compiler, then reinstall."
        )
    elif runnable[-1] not in library.available_isas():
        logger.warning(
            "The %s kernels were not built, so slower ones run. Reinstall with a newer compiler.",
            runnable[-1],
        )
    return library.choose_isa()
