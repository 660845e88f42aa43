import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import interp

torch.set_num_threads(1)
settings.register_profile(
    "quick",
    max_examples=int(os.environ.get("INTERP_FUZZ_EXAMPLES", "60")),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def reference():
    if not (folder := os.environ.get("INTERP_REFERENCE_DIR")):
        pytest.skip("INTERP_REFERENCE_DIR is not set")
    return Path(folder)


@pytest.fixture
def arena(reference):
    return interp.load_model(reference / "first_unique_char_model.pt", task="first-unique")


@pytest.fixture
def model():
    return interp.load_model("first-unique")


@pytest.fixture
def task():
    return interp.get_task("first-unique")


@pytest.fixture
def toks(task):
    return task.sample(24, seed=1).toks


@pytest.fixture
def propagator():
    return interp.load_model("propagator")


@pytest.fixture
def question():
    return interp.get_task("search", vertices=21, lookahead=5, test=True).question(seed=3)
