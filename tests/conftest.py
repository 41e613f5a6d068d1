import pytest

from tests.harness import RUNTIMES, Gateway
from tests.models import DECISION_FAMILIES, tiny_model, tiny_projector


@pytest.fixture(scope="session")
def d1_file():
    return tiny_model("lfm2-d1")


@pytest.fixture(scope="session")
def d1(d1_file):
    """Shared by tests that neither harm it nor count on its cache being cold."""
    with Gateway({"lfm2-d1": {"source": d1_file, "threads": 1}}) as gateway:
        yield gateway


@pytest.fixture(scope="session")
def d1_on_torch(d1_file):
    """Shared like `d1`. It has no periodic probe, so that tests can count its batches."""
    model = {"source": d1_file, "threads": 1, "runtime": "torch", "probe_interval_s": 86_400}
    with Gateway({"lfm2-d1": model}) as gateway:
        yield gateway


@pytest.fixture(scope="module", params=RUNTIMES)
def runtime(request):
    """Runs a test once for each runner. Pass it as the `runtime` of an `lfm2-d1` model."""
    return request.param


@pytest.fixture
def d1_on_runtime(request, runtime):
    return request.getfixturevalue("d1_on_torch" if runtime == "torch" else "d1")


@pytest.fixture(scope="session")
def every_family():
    """One gateway with a model of each decision family, named after it."""
    models = {
        family: {"source": tiny_model(family), "projector": tiny_projector(family), "threads": 1}
        for family in DECISION_FAMILIES
    }
    with Gateway(models) as gateway:
        yield gateway
