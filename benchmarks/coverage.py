"""How often 95 % intervals cover the true value, on simulated predictions."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from benchmarks.measurement import print_result
from evoslide.evaluation.dice import score_dice
from evoslide.evaluation.scores import PredictionSet, bootstrap_primary_metric, compute_paired_intervals
from evoslide.tasks.classification import Classification
from evoslide.tasks.predictions import Predictions

PATIENT_COUNTS = (20, 100, 1000)
TRIAL_COUNT = 300
MIN_COVERAGE = 0.9
POPULATION_SIZE = 400_000  # patients, from whom the true values are computed
PREVALENCES = {
    "balanced": (0.5, 0.5),
    "5 % class": (0.95, 0.05),
    "3 classes": (0.7, 0.2, 0.1),
    "8 classes": (0.3, 0.2, 0.15, 0.1, 0.1, 0.05, 0.05, 0.05),
}
SEPARATIONS = {"moderate": 1.5, "high": 3.3}  # the true class's mean score, in standard deviations of the noise
MAX_SLIDE_COUNTS = (1, 5)  # of a patient
BASELINE_SEPARATION_RATIO = 0.8
TILE_COUNT = 40  # of each slide, for the Dice score


@dataclass(frozen=True)
class Scenario:
    prevalences: tuple[float, ...]
    separation: float
    max_slide_count: int

    @property
    def task(self):
        return Classification("label", tuple(map(str, range(len(self.prevalences)))))

    def draw_cohort(self, patient_count, rng):
        """Return a model's and a baseline's predictions. Errors are correlated within patients and across methods.

        Cohorts that lack a class are drawn again, since macro-F1 is defined on the classes of the cohort.
        """
        class_count, patient_labels = len(self.prevalences), []
        while len(np.unique(patient_labels)) < class_count:
            patient_labels = rng.choice(class_count, patient_count, p=self.prevalences)
        patients = np.repeat(np.arange(patient_count), rng.integers(1, self.max_slide_count + 1, patient_count))
        labels = patient_labels[patients]
        patient_noise = 0.8 * rng.normal(size=(patient_count, class_count))[patients]
        predictions = {}
        for method, separation in (
            ("model", self.separation),
            ("baseline", BASELINE_SEPARATION_RATIO * self.separation),
        ):
            logits = (
                separation * np.eye(class_count)[labels] + patient_noise + 0.6 * rng.normal(size=patient_noise.shape)
            )
            logits += np.log(self.prevalences) / (2 * separation)  # the default decision rule's partial prior
            predictions[method] = Predictions.from_values(self.task.compute_predictions(logits))
        return PredictionSet(labels, patients, predictions)

    def compute_true_scores(self, rng):
        """Return the model's macro-F1 in the population, and its gain over the baseline."""
        population = self.draw_cohort(POPULATION_SIZE // self.max_slide_count, rng)
        model, baseline = (
            self.task.compute_primary_metric(population.targets, predictions.values.argmax(axis=1))
            for predictions in population.predictions.values()
        )
        return model, model - baseline


def measure_coverage(scenario, patient_count, trial_count, rng):
    """Return the coverage of the intervals of macro-F1 and of the gain, and the mean width of the former."""
    true_score, true_gain = scenario.compute_true_scores(rng)
    trials = []
    for _ in range(trial_count):
        resampled = bootstrap_primary_metric(scenario.task, [scenario.draw_cohort(patient_count, rng)], rng)
        model, baseline = compute_paired_intervals("f1", resampled, "model").values()
        covers_score = model["f1_low"] <= true_score <= model["f1_high"]
        covers_gain = baseline["gain_low"] <= true_gain <= baseline["gain_high"]
        trials.append((covers_score, covers_gain, model["f1_high"] - model["f1_low"]))
    return np.mean(trials, axis=0)


def _draw_tiles(patient_count, failure_rate, rng):
    """Return the arguments of `score_dice` for two slides a patient. On `failure_rate` of patients, it fails."""
    slide_indices = np.repeat(np.arange(2 * patient_count), TILE_COUNT)
    patients = slide_indices // 2
    is_tumour = rng.random(len(patients)) < rng.uniform(0.1, 0.6, 2 * patient_count)[slide_indices]
    error_rates = np.where(rng.random(patient_count) < failure_rate, 0.7, 0.01)
    return is_tumour ^ (rng.random(len(patients)) < error_rates[patients]), is_tumour, patients, slide_indices


def measure_dice_coverage(patient_count, failure_rate, trial_count, rng):
    """Return the coverage of the interval of the Dice score."""
    true_score, _, _ = score_dice(*_draw_tiles(10_000, failure_rate, rng), rng)
    trials = (score_dice(*_draw_tiles(patient_count, failure_rate, rng), rng) for _ in range(trial_count))
    return np.mean([low <= true_score <= high for _, low, high in trials])


def bench_intervals(data_directory, work_directory):
    """Measure the coverage of each kind of interval, in the worst scenario and on average."""
    rng = np.random.default_rng(0)
    for patient_count in PATIENT_COUNTS:
        results = {}
        for classes, accuracy, max_slide_count in product(PREVALENCES, SEPARATIONS, MAX_SLIDE_COUNTS):
            scenario = Scenario(PREVALENCES[classes], SEPARATIONS[accuracy], max_slide_count)
            title = f"{classes}, {accuracy} accuracy, 1-{max_slide_count} slides"
            results[title] = measure_coverage(scenario, patient_count, TRIAL_COUNT, rng)
        print(f"  {patient_count:,} patients")
        for index, name in enumerate(("macro-F1", "gain")):
            coverages = {title: values[index] for title, values in results.items()}
            worst_title = min(coverages, key=coverages.get)
            print_result(f"{name}, mean coverage", np.mean(list(coverages.values())))
            print_result(f"  lowest ({worst_title})", coverages[worst_title], at_least=MIN_COVERAGE)
        print_result("macro-F1, mean width", np.mean([width for *_, width in results.values()]))
        dice_coverages = [measure_dice_coverage(patient_count, rate, TRIAL_COUNT, rng) for rate in (0.03, 0.3)]
        print_result("Dice, lowest coverage", min(dice_coverages), at_least=MIN_COVERAGE)
