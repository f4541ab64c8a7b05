import shutil

import pytest
from huggingface_hub import constants

from tests.deploy.agent import pod
from tests.deploy.manifests import SELDON


@pytest.fixture
def weights_artifact(tmp_path, tiny_llama):
    folder = shutil.copytree(SELDON / "artifacts/s3-weights", tmp_path / "artifact")
    shutil.copytree(tiny_llama, folder / "weights", dirs_exist_ok=True)
    return folder


@pytest.fixture
def agent(tmp_path):
    """Its cache volume holds the models that other tests have downloaded."""
    with pod(tmp_path, HF_HUB_CACHE=constants.HF_HUB_CACHE) as playing:
        yield playing
