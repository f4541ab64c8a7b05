import shutil

import pytest

from tests.deploy.agent import pod
from tests.deploy.container import WARM_CACHE
from tests.deploy.manifests import SELDON


@pytest.fixture
def weights_artifact(tmp_path, tiny_llama):
    folder = shutil.copytree(SELDON / "artifacts/s3-weights", tmp_path / "artifact")
    shutil.copytree(tiny_llama, folder / "weights", dirs_exist_ok=True)
    return folder


@pytest.fixture
def agent(tmp_path):
    with pod(tmp_path, **WARM_CACHE) as playing:
        yield playing
