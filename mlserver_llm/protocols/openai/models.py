"""The shapes of `/v1/models`."""

from starlette.responses import Response

from mlserver_llm.errors import RequestError
from mlserver_llm.generation.generator import Generator
from mlserver_llm.protocols import registry
from mlserver_llm.protocols.exchange import Json, refuse, respond
from mlserver_llm.protocols.openai.chat import ChatCall


def list_models() -> Response:
    cards = [_card(*entry) for entry in sorted(registry.models().items())]
    return respond({"object": "list", "data": cards})


def show_model(name: str) -> Response:
    try:
        return respond(_card(*registry.find(name)))
    except RequestError as error:
        return refuse(ChatCall, error)


def _card(name: str, generator: Generator) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": generator.loaded_at,
        "owned_by": "mlserver-llm",
        "max_model_len": generator.capabilities.max_model_len,
    }
