"""The columns of a table of vectors: which are features, and how they are matched to a model's."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from synthetic_inputs import create_cohort, load_labelled_cases

from evoslide import EvoslideError, Model, add, evaluate, fit, query

NAMES = ["solidity", "area", "perimeter", "eccentricity", "extent", "density", "entropy", "contrast"]


def write_table(directory, names=NAMES, name="table", seed=0, prefix="", **extra_columns):
    """Write a cohort whose features have `names`. Returns the table, its path and the sheet's path."""
    dataset = create_cohort(feature_count=len(names), slides_per_patient=1, signal=5, seed=seed, prefix=prefix)
    _, sheet_path = dataset.write(directory, f"{name}-sheet")
    table = pd.DataFrame(dataset.vectors, columns=names).assign(slide_id=dataset.sheet["slide_id"], **extra_columns)
    table.to_csv(directory / f"{name}.csv", index=False)
    return table, directory / f"{name}.csv", sheet_path


def load_feature_names(directory, *arguments, **extra_columns):
    _, *inputs = write_table(directory, *arguments, **extra_columns)
    return list(load_labelled_cases(*inputs).features.feature_names)


def query_probabilities(model, table, path, **options):
    table.to_csv(path, index=False)
    return [answer.probabilities for answer in query(model, path, **options).answers]


@pytest.fixture(scope="module")
def named_study(tmp_path_factory):
    """Return a model that was fitted on `NAMES`, and its table."""
    directory = tmp_path_factory.mktemp("named")
    table, *inputs = write_table(directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("evoslide.commands.fit.write_study_report", lambda path, report: (path / "report.html").touch())
        return fit(*inputs, directory / "study", method="pca").model, table


@pytest.mark.parametrize(
    "edit",
    [
        lambda table: table.rename(columns={"solidity": "Solidity"}),
        lambda table: table.rename(columns=str.upper),
        lambda table: table.iloc[:, ::-1],
        lambda table: table.assign(age=60, batch_id=3, CD3=0.5, CD8=0.1),
    ],
)
def test_features_are_matched_by_name(named_study, tmp_path, edit):
    model, table = named_study
    assert model.feature_names == tuple(sorted(NAMES))
    expected = query_probabilities(model, table, tmp_path / "clean.csv")
    assert query_probabilities(model, edit(table), tmp_path / "edited.csv") == expected


def test_renamed_feature_is_refused_until_it_is_listed(named_study, tmp_path):
    model, table = named_study
    expected = query_probabilities(model, table, tmp_path / "clean.csv")
    renamed = table.rename(columns={"solidity": "convexity"})
    with pytest.raises(EvoslideError, match=r"renamed.csv lacks .* solidity.*--features"):
        query_probabilities(model, renamed, tmp_path / "renamed.csv")
    features = ",".join(renamed.columns[:-1])
    assert query_probabilities(model, renamed, tmp_path / "renamed.csv", features=features) == expected


def test_several_renamed_features_are_refused_even_if_listed(named_study, tmp_path):
    model, table = named_study
    renamed = table.rename(columns={NAMES[0]: "a", NAMES[1]: "z"})
    with pytest.raises(EvoslideError, match="which is which is unknown"):
        query_probabilities(model, renamed, tmp_path / "renamed.csv", features=",".join(renamed.columns[:-1]))


def test_model_matches_a_data_frame_by_name(named_study):
    model, table = named_study
    assert sorted(NAMES) != NAMES
    expected = model.predict_proba(table[sorted(NAMES)].to_numpy())
    assert (model.predict_proba(table) == expected).all()
    with pytest.raises(EvoslideError, match="lacks the model's feature columns solidity"):
        model.predict(table.rename(columns={"solidity": "convexity"}))


def test_numbered_family_does_not_displace_named_columns(tmp_path, rng):
    texture = {f"haralick_{index}": rng.normal(size=40) for index in range(13)}
    with pytest.raises(EvoslideError, match=r"haralick_0.*--features"):
        load_feature_names(tmp_path, **texture)


def test_evaluate_and_add_match_features_by_name(named_study, tmp_path):
    model, _ = named_study
    _, *inputs = write_table(tmp_path, ["Solidity", *NAMES[1:]], seed=1, prefix="x")
    assert evaluate(model, *inputs, tmp_path / "external").metrics["organs"]["all"]["macro_f1"] > 0.9
    model.save(tmp_path / "model.evoslide")
    add(tmp_path / "model.evoslide", *inputs)
    [answer, *_] = query(tmp_path / "model.evoslide", inputs[0], same_patient=True).answers
    assert answer.neighbours[0].distance < 1e-4


@pytest.mark.parametrize("filename", ["vectors.npz", "one.npy"])
def test_unnamed_features_are_refused_by_a_model_with_names(named_study, tmp_path, filename):
    dataset = create_cohort(feature_count=len(NAMES))
    dataset.write(tmp_path)
    np.save(tmp_path / "one.npy", dataset.vectors[0])
    with pytest.raises(EvoslideError, match=f"{filename} has no feature names"):
        query(named_study[0], tmp_path / filename)


def test_model_without_names_takes_numbered_columns_and_refuses_named_ones(named_study, tmp_path):
    model, table = named_study
    expected = query_probabilities(model, table, tmp_path / "clean.csv")
    unnamed_model = replace(model, feature_names=())
    numbered = table.rename(columns={name: f"dim_{index + 1}" for index, name in enumerate(sorted(NAMES))})
    assert query_probabilities(unnamed_model, numbered, tmp_path / "numbered.csv") == expected
    with pytest.raises(EvoslideError, match=r"order.*--features"):
        query_probabilities(unnamed_model, table, tmp_path / "named.csv")


def test_migrated_model_reads_columns_as_its_release_did(named_study, tmp_path):
    model, table = named_study
    replace(model, feature_names=None).save(tmp_path / "migrated.evoslide")
    migrated = Model.load(tmp_path / "migrated.evoslide")
    expected = query_probabilities(model, table, tmp_path / "clean.csv")
    assert query_probabilities(migrated, table.assign(cv_area=0.5), tmp_path / "table.csv") == expected


def test_wider_embedding_is_not_truncated_to_the_model(named_study, tmp_path):
    model = replace(named_study[0], feature_names=tuple(f"f{index}" for index in range(8)))
    _, path, _ = write_table(tmp_path, [f"f{index}" for index in range(12)])
    with pytest.raises(EvoslideError, match="12 against 8"):
        query(model, path)


def test_markers_and_ratios_are_features_and_dates_and_folds_are_not(tmp_path):
    names = [*NAMES, "CD3", "CD8", "fold_change"]
    assert load_feature_names(tmp_path, names, scanDate=20200101, fold=np.arange(40) % 5) == sorted(names)


def test_embedding_columns_are_the_features_beside_other_numbers(tmp_path):
    names = [f"f{index}" for index in range(12)]
    assert load_feature_names(tmp_path, names, y=np.arange(40) % 2, age=60) == names


@pytest.mark.parametrize(
    "extra_columns",
    [
        {"y": np.arange(40) % 2},
        {"grade": 7.5 - 2 * (np.arange(40) % 2)},
        {"outcome": np.r_[1, np.arange(1, 40) % 2]},
        {"subgroup": np.arange(40) % 4},
        {"scanned": 20200101 + np.arange(40) % 27},
        {"scanned": 1_600_000_000 + 977 * np.arange(40)},
        {"batch": np.arange(40) // 10},
        {"n": np.arange(40)},
        {"f0": 0.5, "f1": 1.5},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_doubtful_column_is_a_question_that_the_option_settles(tmp_path, run_cli, extra_columns):
    _, *inputs = write_table(tmp_path, **extra_columns)
    message = " ".join(run_cli("check", *inputs, exit_status=2).stderr.split())
    assert all(part in message for part in ("table.csv", next(iter(extra_columns)), "--features"))
    assert (
        "8 features. Feature columns: area, contrast" in run_cli("check", *inputs, "--features", ",".join(NAMES)).stderr
    )


def test_counts_that_are_independent_of_the_label_are_features(tmp_path, rng):
    counts = {f"count of {first}{second}": rng.poisson(rng.uniform(0.1, 20), 40) for first in NAMES for second in NAMES}
    assert len(load_feature_names(tmp_path, **counts)) == len(NAMES) + len(counts)
