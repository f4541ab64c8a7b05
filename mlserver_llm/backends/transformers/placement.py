"""Where a model runs, and at what width."""

from typing import Any

import torch

from mlserver_llm.errors import LoadError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(setting: str) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if setting == "cpu" or (setting == "auto" and not gpus):
        return torch.device("cpu")
    if not gpus:
        raise LoadError(
            f"`device` is {setting!r}, but torch {torch.__version__} sees no GPU; set it to "
            "'cpu' or 'auto', or run with a GPU and a CUDA build of torch."
        )
    index = int(setting.partition(":")[2] or 0)
    if index >= gpus:
        raise LoadError(f"`device` is {setting!r}, but the last GPU here is 'cuda:{gpus - 1}'.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_dtype(setting: str, config: Any, device: torch.device) -> torch.dtype:
    if setting != "auto":
        return DTYPES[setting]
    stored: Any = config.dtype or getattr(config.get_text_config(), "dtype", None)
    dtype: torch.dtype = stored if stored in DTYPES.values() else torch.float32
    if device.type == "cuda" and dtype == torch.bfloat16:
        # Before Ampere, bfloat16 is only emulated.
        return dtype if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return dtype
