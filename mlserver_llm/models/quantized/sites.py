"""Finds where a checkpoint's linear layers belong in a transformers model, which renames them."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from mlserver_llm.errors import LoadError
from mlserver_llm.weights.source import WeightSource

_EXPERT = re.compile(r"\.experts\.(\d+)\.(\w+)$")
_ROLES = {"w1": "gate", "w3": "up", "w2": "down"}
_ROLES |= {f"{role}_proj": role for role in ("gate", "up", "down")}
# Subclasses, such as routers, may compute something else.
_LINEAR_CLASSES = ("Linear", "Conv1D", "FalconLinear")
# Small layers that steer the rest, and towers that text never passes through.
_LEFT_IN_FLOATS = re.compile(
    r"\.(gate|router|shared_expert_gate|dt_proj)$|router\.|vision|visual|audio|multi_modal"
)


@dataclass(frozen=True)
class Site:
    layer: str
    """Its name in the checkpoint."""
    module: str
    """The model's name for it, or for the experts that it is one of."""
    outputs: int
    inputs: int
    worth_quantizing: bool
    biased: bool = False
    transposed: bool = False
    expert: tuple[int, str] | None = None
    """Its number, and `gate`, `up` or `down`."""


def find_sites(model: Any, source: WeightSource) -> list[Site]:
    """`model` may be on the meta device."""
    transforms = get_model_conversion_mapping(model)
    renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
    parameters = model.state_dict()
    sites = []
    for layer in sorted({name.rpartition(".")[0] for name in source.files.shapes}):
        packed = bool(source.packed_names(layer))
        if not packed and f"{layer}.weight" not in source.files:
            continue
        target, converted = rename_source_key(
            f"{layer}.weight", renamings, converters, model.base_model_prefix, parameters
        )
        if target not in parameters and f"{layer}.weight" in parameters:
            target, converted = f"{layer}.weight", None
        if target not in parameters:
            continue
        find = _expert_site if converted else _linear_site
        if site := find(model, layer, target.rpartition(".")[0]):
            sites.append(site)
        elif packed:
            raise LoadError(
                f"Model {source.files.model!r} stores {layer} quantized, but it is no plain "
                "linear layer in this architecture; use an unquantized checkpoint."
            )
    return sites


def _linear_site(model: Any, layer: str, name: str) -> Site | None:
    module = model.get_submodule(name)
    if type(module).__name__ not in _LINEAR_CLASSES:
        return None
    transposed = not isinstance(module, nn.Linear)
    outputs, inputs = (module.weight.T if transposed else module.weight).shape
    spared = (
        module is model.get_output_embeddings()
        or _LEFT_IN_FLOATS.search(name)
        or set(name.split(".")) & set(model._keep_in_fp32_modules or ())
    )
    return Site(layer, name, outputs, inputs, not spared, module.bias is not None, transposed)


def _expert_site(model: Any, layer: str, name: str) -> Site | None:
    experts, match = model.get_submodule(name), _EXPERT.search(layer)
    plain = (
        {key for key, _ in experts.named_parameters()} == {"gate_up_proj", "down_proj"}
        and getattr(experts, "is_concatenated", True)
        and not getattr(experts, "is_transposed", False)
        and not getattr(experts, "has_post_expert_norm", False)
    )
    if not (plain and match and match[2] in _ROLES):
        return None
    role, (_, hidden, inner) = _ROLES[match[2]], experts.down_proj.shape
    outputs, inputs = (hidden, inner) if role == "down" else (inner, hidden)
    return Site(layer, name, outputs, inputs, True, expert=(int(match[1]), role))
