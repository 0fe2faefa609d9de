"""The public Python functions, the command line, and the objects that outlive one call."""

import inspect
import re
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
import typer
from synthetic_inputs import SMALL_BUDGETS, create_unbalanced_cohort, load_labelled_cases, read_bag_features

import evoslide
from evoslide.cli.commands import app
from evoslide.data.columns import SheetOptions
from evoslide.data.loader import CaseLoader, SlideScope
from evoslide.encoders.encoder import Encoder
from evoslide.evaluation import study as study_module
from evoslide.evaluation.schemes import Scheme, create_grouped_schemes
from evoslide.extraction.config import ExtractionConfig
from evoslide.inference.session import InferenceSession
from evoslide.training.config import ExecutionContext, TrainingConfig
from evoslide.training.options import TrainingOptions

COMMANDS = typer.main.get_command(app).commands
FUNCTION_NAMES = [name for name in evoslide.__all__ if name.islower()]
MODEL_METHODS = ["load", "save", "classes", "transform", "predict_proba", "predict"]
PRINT_OPTIONS = {"check": {"list_all"}, "query": {"as_json"}}  # these only format the result

# The command line of version 0.1. Add to it, and never remove from it. An option has one "=" for each of its values,
# and an optional argument ends in "?".
SHEET_OPTIONS = "--id= --label= --patient= --hospital= --worksheet= --slide-table= --organ= --features= --patient-ids="
EXTRACTION_OPTIONS = (
    "--encoder= --slide-mpp= --weights= --mpp= --tile-px= --tile-filter= --mask= --max-tiles= --views= --device= "
    "--precision= --scheduler= --read-timeout= --jobs="
)
STUDY_OPTIONS = (
    "--output= -o= --runs= --evaluations= --fine-evaluations= --generations= --epochs= --outlines= --tumour= --folds= "
    f"--seed= --allow-overlap --overwrite {SHEET_OPTIONS} {EXTRACTION_OPTIONS}"
)
RELEASED_COMMANDS = {
    "demo": ("", "--output= -o= --jobs="),
    "check": ("source sheet", f"--all --slide-mpp= --encoder= {SHEET_OPTIONS}"),
    "embed": ("slides", f"--output= -o= --sheet= --shard= --dry-run --id= --worksheet= {EXTRACTION_OPTIONS}"),
    "fit": (
        "source sheet",
        "--method= --preset= --max-size= --size= --head= --best-for= --pilot --fitness= --population= --mutation= "
        f"--crossover= --patience= {STUDY_OPTIONS}",
    ),
    "query": (
        "model source",
        "--top= --sheet= --json --output= -o= --other-hospitals --same-patient --region==== --explain= "
        f"{SHEET_OPTIONS} {EXTRACTION_OPTIONS}",
    ),
    "evaluate": (
        "model source sheet",
        f"--output= -o= --allow-overlap --overwrite {SHEET_OPTIONS} {EXTRACTION_OPTIONS}",
    ),
    "add": ("model source sheet?", f"{SHEET_OPTIONS} {EXTRACTION_OPTIONS}"),
    "remove": ("model ids", ""),
    "export": ("model", "--output= -o= --shareable --organ= --overwrite"),
    "compare": ("source sheet", f"--full --only= --repeats= --outside== --vim= {STUDY_OPTIONS}"),
    "tumour": ("source", f"--output= -o= --outlines= --normal= --overwrite {EXTRACTION_OPTIONS}"),
    "encoders": ("", ""),
}


def get_public_callable(name):
    return getattr(evoslide.Model if name in MODEL_METHODS else evoslide, name)


@pytest.mark.parametrize("name", [*FUNCTION_NAMES, *MODEL_METHODS, "EvolutionaryProjection", "EvolutionarySelector"])
def test_every_parameter_is_named_and_documented(name):
    function = get_public_callable(name)
    parameters = inspect.signature(function).parameters
    assert not {parameter.kind.name for parameter in parameters.values()} & {"VAR_KEYWORD", "VAR_POSITIONAL"}
    numpydoc_entries = re.findall(r"^(\w[\w, ]*) : \S", inspect.getdoc(function), re.MULTILINE)
    assert set(parameters) - {"self"} <= set(", ".join(numpydoc_entries).split(", "))


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_function_parameters_equal_the_command_options(name):
    option_names = {parameter.name for parameter in COMMANDS[name].params} - PRINT_OPTIONS.get(name, set())
    assert set(inspect.signature(getattr(evoslide, name)).parameters) == option_names


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_unknown_keyword_raises_type_error(name, tmp_path):
    function = getattr(evoslide, name)
    parameters = inspect.signature(function).parameters.values()
    required = [tmp_path / parameter.name for parameter in parameters if parameter.default is parameter.empty]
    with pytest.raises(TypeError, match=f"{name}.*'lable'"):
        function(*required, lable="subtype")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", RELEASED_COMMANDS)
def test_released_arguments_and_options_are_still_accepted(name):
    arguments, options = [], set()
    for parameter in COMMANDS[name].params:
        if parameter.param_type_name == "argument":
            arguments.append(parameter.name + ("" if parameter.required else "?"))
        else:
            value_count = 0 if parameter.is_flag else parameter.nargs
            options |= {flag + "=" * value_count for flag in parameter.opts}
    released_arguments, released_options = RELEASED_COMMANDS[name]
    assert arguments == released_arguments.split()
    assert set(released_options.split()) <= options


def test_version_option_prints_the_package_version(run_cli):
    assert re.match(r"\d+\.\d+", evoslide.__version__)
    assert run_cli("--version").stdout.split() == ["evoslide", evoslide.__version__]


@pytest.mark.parametrize("arguments", [["--help"], ["fit", "--help"]], ids=" ".join)
def test_help_does_not_import_numpy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "evoslide", *arguments]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "typer" in modules
    assert "numpy" not in modules


def test_session_builds_its_encoder_once(slide_study, small_encoder, monkeypatch):
    encoders, original_init = [], Encoder.__init__

    def record_init(encoder, *arguments, **keywords):
        encoders.append(encoder)
        original_init(encoder, *arguments, **keywords)

    monkeypatch.setattr(Encoder, "__init__", record_init)
    model = evoslide.Model.load(slide_study / "study")
    with InferenceSession(model, ExtractionConfig(**small_encoder), jobs=1) as session:
        assert not encoders
        for slide_id in ("S00", "S01"):
            loader = CaseLoader(slide_study / f"slides/{slide_id}.tif", None, SheetOptions(), SlideScope.ALL)
            with session.open_cases(loader, organ=None) as cases:
                expected = read_bag_features(slide_study / f"study/features/{slide_id}.h5").mean(axis=0)
                assert cases.features.means[0] == pytest.approx(expected, abs=1e-2)
    assert len(encoders) == 1


@pytest.mark.parametrize("method", ["select", "project", "pca"])
def test_fold_result_survives_its_checkpoint(tmp_path, monkeypatch, method):
    cases = load_labelled_cases(*create_unbalanced_cohort((30, 14, 8)).write(tmp_path))
    config = TrainingConfig.from_options(TrainingOptions(method=method, **SMALL_BUDGETS), cases.features.feature_count)
    split = create_grouped_schemes(cases, seed=0, organ="all")[0].splits[0]
    context = ExecutionContext(checkpoint_directory=tmp_path / "checkpoints")

    def run_one_fold():
        study = study_module.run_study({"all": cases}, {"all": [Scheme("patient", [split])]}, config, 0, context)
        return study.results[0].folds[0]

    computed = run_one_fold()
    monkeypatch.setattr(study_module, "run_fold", lambda *arguments: pytest.fail("The fold was computed again."))
    restored = run_one_fold()

    assert (computed.support is not None, computed.evolved is not None) == (method == "select", method == "project")
    np.testing.assert_equal(asdict(restored), asdict(computed))
    assert list(restored.methods) == list(computed.methods)
