"""The commands and snippets in the documentation, run in order on synthetic slides."""

import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image
from synthetic_inputs import create_cohort, create_tissue_image, write_slides

from evoslide.cli.commands import app
from evoslide.slides.synthetic import write_slide

REPOSITORY_ROOT = Path(__file__).parent.parent
DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
README_PATH = REPOSITORY_ROOT / "README.md"
EXECUTED_PAGES = ["slides", "features", "archive", "encoders", "clusters", "python", "papers"]
SKIPPED_COMMAND = re.compile(r"make (demo|test|bench)|pip install")  # CI and `make bench` run these
SHELL_DEFAULT = re.compile(r"\$\{\w+:-(\w+)\}")  # ${NAME:-default}
RELATIVE_LINK = re.compile(r"\]\(([^)#:]*)#?([^):]*)\)")  # its path and its anchor
LEFT_HALF_ANNOTATION = '{"type": "Polygon", "coordinates": [[[0, 0], [224, 0], [224, 448], [0, 448]]]}'


def read_code_blocks(page_path):
    """Return the language and the code of each shell or Python block in a Markdown file."""
    return re.findall(r"```(sh|python)\n(.*?)```", page_path.read_text(), re.DOTALL)


def run_shell_block(code, run_cli):
    for line in code.splitlines():
        if not SKIPPED_COMMAND.match(line):
            program, *arguments = shlex.split(SHELL_DEFAULT.sub(r"\1", line), comments=True)
            assert program == "evoslide"
            run_cli(*arguments)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """Return a directory with every input that the documentation's examples name."""
    directory = tmp_path_factory.mktemp("docs")
    write_slides(directory, 12, side=448)
    write_slide(directory / "new.tif", create_tissue_image(side=448, seed=99), 1.0)

    dataset = create_cohort(patient_count=12, slides_per_patient=1)
    dataset.sheet["slide_id"] = [f"S{index:02d}" for index in range(12)]
    vectors_path, _ = dataset.write(directory, "temporary")  # the default name would replace the slides' sheet
    vectors_path.rename(directory / "vectors.npz")
    create_cohort(prefix="x", seed=1).write(directory, "outside")

    for class_name, pattern in (("tumour", "sheets"), ("normal", "fibres")):
        class_directory = directory / "tiles" / class_name
        class_directory.mkdir(parents=True)
        for index in range(4):
            Image.fromarray(create_tissue_image(pattern, 224, seed=index)).save(class_directory / f"{index}_0.png")

    (directory / "outlines").mkdir()
    for index in range(8):
        (directory / f"outlines/S{index:02d}.geojson").write_text(LEFT_HALF_ANNOTATION)
    return directory


@pytest.fixture
def local_slurm(monkeypatch):
    """Replace dask-jobqueue's `SLURMCluster` by a local cluster of one worker."""
    from distributed import LocalCluster

    class FakeSlurmCluster(LocalCluster):
        def __init__(self, cores, processes, memory, walltime):
            super().__init__(n_workers=1, processes=False, dashboard_address=None, host="127.0.0.1", protocol="tcp")

        def scale(self, n=None, jobs=None):
            super().scale(1 if jobs else n)

    monkeypatch.setitem(sys.modules, "dask_jobqueue", SimpleNamespace(SLURMCluster=FakeSlurmCluster))


def test_every_page_with_runnable_code_is_executed():
    pages_with_code = {
        page_path.stem
        for page_path in DOCS_DIRECTORY.glob("*.md")
        if any(not SKIPPED_COMMAND.match(code) for _, code in read_code_blocks(page_path))
    }
    assert pages_with_code == set(EXECUTED_PAGES)


def test_documented_examples_run(workspace, run_cli, monkeypatch, local_slurm, stub_report):
    def run_page(page_path):
        for language, code in read_code_blocks(page_path):
            if language == "python":
                exec(code, {})
            else:
                run_shell_block(code, run_cli)

    monkeypatch.chdir(workspace)
    for name in EXECUTED_PAGES:
        run_page(DOCS_DIRECTORY / f"{name}.md")
    shutil.rmtree(workspace / "study")  # the README starts without a study
    run_page(README_PATH)


def test_relative_links_and_anchors_resolve():
    for page_path in [README_PATH, *DOCS_DIRECTORY.glob("*.md")]:
        for target, anchor in RELATIVE_LINK.findall(page_path.read_text()):
            target_path = page_path.parent / target if target else page_path
            assert target_path.exists(), target
            if anchor:
                assert f"# {anchor.replace('-', ' ')}" in target_path.read_text().lower()


def test_every_command_help_has_an_example(run_cli):
    for command in app.registered_commands:
        _, _, example = run_cli(command.name, "--help").stdout.partition("Example:")
        assert f"evoslide {command.name}" in example


def test_demo_classifies_its_new_slide(tmp_path, run_cli):
    output = run_cli("demo", "-o", tmp_path).stdout
    assert "synthetic-new: glands" in output
    assert "Out of distribution" not in output
    assert str(tmp_path / "study/report.html") in output
