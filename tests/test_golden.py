"""Compare the public interface's outputs with those recorded in tests/golden/ by golden_cases.py."""

import json
import math

import pytest
from golden_cases import CASES, GOLDEN_DIRECTORY, Workspace, convert_to_json

TOLERANCE = 5e-4  # absolute and relative; covers rounding to 4 decimals and float32 differences between CPUs
MAX_REPORTED_DIFFERENCES = 20


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("golden"))


def find_differences(actual, expected, path):
    """Yield a message for each value that differs. Only floats are compared with a tolerance."""
    match actual, expected:
        case dict(), dict():
            for key in sorted(actual.keys() ^ expected.keys()):
                yield f"{path}: key {key!r} is {'missing' if key in expected else 'unexpected'}"
            for key in sorted(actual.keys() & expected.keys()):
                yield from find_differences(actual[key], expected[key], f"{path}/{key}")
        case list(), list() if len(actual) == len(expected):
            for index, pair in enumerate(zip(actual, expected, strict=True)):
                yield from find_differences(*pair, f"{path}[{index}]")
        case (float(), float() | int()) | (int(), float()):
            if not math.isclose(actual, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE):
                yield f"{path}: expected {expected!r}, got {actual!r}"
        case _ if actual != expected:
            yield f"{path}: expected {expected!r}, got {actual!r}"


@pytest.mark.parametrize("name", CASES)
def test_output_matches_recording(name, workspace):
    expected = json.loads((GOLDEN_DIRECTORY / f"{name}.json").read_bytes())
    differences = list(find_differences(convert_to_json(CASES[name](workspace)), expected, name))
    if differences:
        pytest.fail("\n".join([f"{len(differences)} values differ:", *differences[:MAX_REPORTED_DIFFERENCES]]))
