"""Fixtures that several test modules share."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from synthetic_inputs import TILE_PX, create_cohort, write_slides

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Keep the tests out of the user's cache directory."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("EVOSLIDE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def data_directory():
    """Return the evaluation data directory, or skip the test if there is none."""
    if "EVOSLIDE_DATA" not in os.environ:
        pytest.skip("EVOSLIDE_DATA is not set to the evaluation data directory")
    return Path(os.environ["EVOSLIDE_DATA"])


@dataclass
class CliResult:
    """A command's exit status, standard output and standard error."""

    exit_status: int
    stdout: str
    stderr: str


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Return a function that runs the command line in this process, and asserts its `exit_status`."""
    from evoslide.cli.app import main

    def run_command(*arguments, exit_status=0):
        monkeypatch.setattr(sys, "argv", ["evoslide", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        result = CliResult(exit_info.value.code or 0, *capsys.readouterr())
        assert result.exit_status == exit_status, result.stderr
        return result

    return run_command


@pytest.fixture
def stub_report(monkeypatch):
    """Make `fit` write an empty report, since the real one takes most of a small study's time."""

    def write_empty_report(output_directory, report):
        (output_directory / "report.html").touch()

    monkeypatch.setattr("evoslide.commands.fit.write_study_report", write_empty_report)


@pytest.fixture(scope="session")
def small_encoder(tmp_path_factory):
    """Return the extraction options of a ResNet-18 with random weights, on small tiles."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    weights_path = tmp_path_factory.mktemp("weights") / "resnet18.safetensors"
    save_file(timm.create_model("resnet18").state_dict(), weights_path)
    return {"encoder": "resnet18", "weights": weights_path, "tile_px": TILE_PX, "device": "cpu"}


@pytest.fixture(scope="session")
def slide_study(tmp_path_factory, small_encoder):
    """Return a directory with slides/, sheet.csv and study/. Tests must not modify it."""
    from evoslide import fit

    directory = tmp_path_factory.mktemp("slides")
    slide_directory = write_slides(directory, 16)
    fit(slide_directory, directory / "sheet.csv", directory / "study", views=2, **small_encoder)
    return directory


@pytest.fixture(scope="session")
def vector_study(tmp_path_factory):
    """Return a directory with vectors.npz, sheet.csv and study/. Tests must not modify it."""
    from evoslide import fit

    directory = tmp_path_factory.mktemp("vectors")
    inputs = create_cohort(patient_count=90, class_count=3).write(directory)
    fit(*inputs, directory / "study", method="project")
    return directory


@pytest.fixture
def rng():
    """Return a random generator with a fixed seed."""
    return np.random.default_rng(0)
