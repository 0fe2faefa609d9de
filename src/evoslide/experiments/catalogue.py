"""How the report presents each experiment. Keys are in file names; all but selection's are values of --only."""

from dataclasses import dataclass

from evoslide.experiments.plots import MethodPlot, RowPlot, plot_grid, plot_repeat_boxes
from evoslide.report.charts import PanelPlotter
from evoslide.report.plots import FeatureBarPlot, SeriesPlot


@dataclass(frozen=True)
class Experiment:
    title: str
    caption: str = ""
    plot: PanelPlotter | None = None
    shows_table: bool = True  # on the page; its CSV and LaTeX files are always written
    has_organ_panels: bool = True


SELECTION_EXPERIMENTS = {
    "table_1": Experiment(
        "Table I: the cohort", "Test slides are those of the first repeat.", RowPlot("diagnosis", "slides", "Slides")
    ),
    "table_2": Experiment(
        "Table II: the coarse subset against all features",
        "Mean test F1 of 3-NN. EFV: the coarse stage's subset. MFV: the whole mean vector. KFV: bag against bag.",
        MethodPlot("diagnosis", ("EFV", "MFV", "KFV")),
    ),
    "table_3": Experiment(
        "Table III: single frequent features",
        "First repeat. Each is compared with every feature on the coarse fronts.",
        FeatureBarPlot("share beaten", "Fraction of features outperformed"),
    ),
    "table_4": Experiment(
        "Table IV: fine against coarse",
        "Mean test F1. FFV: the fine stage's subset. Ordered: as many of the most frequent features.",
        MethodPlot("diagnosis", ("FFV", "EFV", "Ordered")),
    ),
    "table_5": Experiment(
        "Table V: stability", "Agreement between the repeats' subsets.", RowPlot("method", "jaccard", "Jaccard index")
    ),
    "wins": Experiment(
        "Wins, ties and losses",
        "Diagnoses, by Wilcoxon's signed-rank test over repeats at 5 %, uncorrected. "
        "Repeats share slides, so the tests are anti-conservative.",
    ),
    "wilcoxon": Experiment("Wilcoxon tests", shows_table=False),
    "compression": Experiment(
        "Compression",
        "The mean dimension of the slide code, and its compression ratios.",
        RowPlot("method", "ratio to MFV", "Compression ratio against MFV"),
    ),
    "difficulty": Experiment(
        "Organs by difficulty",
        "Mean test macro-F1, hardest first.",
        MethodPlot("organ", ("FFV", "MFV")),
        has_organ_panels=False,
    ),
    "figure_3": Experiment(
        "Figure 3: frequent features", "First repeat.", FeatureBarPlot("score", "Frequency score"), shows_table=False
    ),
    "figure_4": Experiment(
        "Figure 4: Pareto fronts",
        "First repeat. The gap between validation and test shows how far the search overfits its validation set.",
        SeriesPlot("size", "macro_f1", "front", "Selected features", "Macro-F1"),
        shows_table=False,
    ),
    "repeats": Experiment("Figure 5: variation over repeats", plot=plot_repeat_boxes, shows_table=False),
    "figure_6": Experiment(
        "Figure 6: a Pareto front for each diagnosis",
        "First repeat. This is fitness, not a held-out score.",
        SeriesPlot("size", "validation_f1", "diagnosis", "Selected features", "Validation F1"),
        shows_table=False,
    ),
}

_SCORE_PLOT = RowPlot("variant", "macro_f1", "Macro-F1 (95 % CI)", ("f1_low", "f1_high"))
OKEN_EXPERIMENTS = {
    "grid": Experiment(
        "Hyperparameter grid",
        "On a tenth of the tiles; the mean over mutation and crossover.",
        plot_grid,
        shows_table=False,
    ),
    "backbones": Experiment("Table 3: backbones", "Under the gcnn head, at 10x.", _SCORE_PLOT),
    "heads": Experiment("Table 4: heads", "On the paper's two-dimensional projection.", _SCORE_PLOT),
    "refinements": Experiment(
        "Table 5: data refinements", "Under cnn1d, or logistic where there are no tiles.", _SCORE_PLOT
    ),
    "magnifications": Experiment("Table 6: magnifications", plot=_SCORE_PLOT),
    "vim4path": Experiment("Table 6: Vim4Path", "Full features under the clam head.", _SCORE_PLOT),
    "outside": Experiment("Table 7: external validation", "Trained on the whole cohort.", _SCORE_PLOT),
    "inference": Experiment(
        "Table 8: inference time",
        "One slide: ten predictions from its features after a warm-up, while other trials run; "
        "and its feature extraction, timed once.",
        RowPlot("variant", "answer_ms", "Milliseconds per prediction"),
    ),
    "generation_time": Experiment(
        "Time per generation",
        "The mean of 50, on the same tiles as PCA and LDA.",
        RowPlot("variant", "ms", "Milliseconds"),
    ),
    "regression": Experiment(
        "Correctness by model and magnification",
        "Logistic regression, with standard errors clustered by slide.",
        RowPlot("term", "log_odds", "Log-odds (95 % CI)", ("low", "high")),
        has_organ_panels=False,
    ),
}
POOLING_EXPERIMENT = "pooling"
OWN_EXPERIMENTS = {
    POOLING_EXPERIMENT: Experiment(
        "Poolings against multiple instance learning",
        "The default preset under each --pooling, and gated attention (Ilse et al., 2018) on all features.",
        _SCORE_PLOT,
    ),
}

# The headings of the page's tables, where they differ from the column names of the CSV files.
COLUMN_TITLES = {
    "auc": "AUROC",
    "macro_f1": "macro-F1",
    "f1_low": "95 % CI, low",
    "f1_high": "95 % CI, high",
    "low": "95 % CI, low",
    "high": "95 % CI, high",
    "log_odds": "log-odds",
    "training_s": "training (s)",
    "answer_ms": "prediction (ms)",
    "sd_ms": "SD (ms)",
    "embedding_s": "extraction (s)",
    "share beaten": "fraction outperformed",
    "of": "features compared",
}
