import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.deploy.compose_file import read_services
from tests.images.building import build_images
from tests.images.containers import Project
from tests.images.network import private_network
from tests.support.programs import require_program


@pytest.fixture(scope="session")
def services():
    passed_on = {name: os.environ[name] for name in os.environ.keys() & {"TORCH_INDEX_URL"}}
    return read_services(env={"CORRAL_THREADS": 1} | passed_on)


@pytest.fixture(scope="session")
def base(services, tmp_path_factory):
    """The base's name, once the services' images have been built on it."""
    require_program("buildah", "apt-get install buildah")
    require_program("ip", "apt-get install iproute2")
    if os.geteuid() != 0:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("building and running the images needs root")
    return build_images(services, tmp_path_factory.mktemp("build"))


@pytest.fixture
def create_project(base, tmp_path, cleanup):
    """The test itself moves into the project's private network."""

    def create(services):
        cleanup.enter_context(private_network())
        cleanup.callback(shutil.rmtree, tmp_path)  # pytest would keep the model's copy
        project = cleanup.enter_context(closing(Project(services, base, tmp_path)))
        project.create()
        return project

    return create


@pytest.fixture
def project(services, create_project):
    """The compose file's project, with the model in its volume, since the private network reaches no hub."""
    model = services["worker-1"]["environment"]["CORRAL_MODEL"]
    snapshot = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*"))
    project = create_project(services)
    volume, cache = project.volume("models"), snapshot.parents[2]
    for folder in (snapshot, snapshot.parents[1] / "refs"):
        shutil.copytree(folder, volume / "hub" / folder.relative_to(cache))
    for path in volume.rglob("*"):
        shutil.chown(path, volume.stat().st_uid, volume.stat().st_gid)
    return project
