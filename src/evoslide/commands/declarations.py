"""Each command's arguments and options, for both Python and the command line. `--help` imports only this module."""

from dataclasses import replace
from pathlib import Path

from evoslide.commands.interface import Command, OptionGroup, Parameter
from evoslide.data.columns import SheetOptions
from evoslide.extraction.config import ExtractionConfig
from evoslide.training.options import TrainingOptions

SOURCE = Parameter(
    "source", Path, "A slide, a feature file, a directory of either, or a table of vectors.", metavar="INPUT"
)
SHEET = Parameter("sheet", Path, "A table of slide ids and diagnoses.", metavar="SHEET")
MODEL = Parameter("model", Path, "A model file, or its study directory.", metavar="MODEL")
OUTPUT_DIRECTORY = Parameter("output", Path, "The directory to write.", flags=("--output", "-o"))
OUTPUT_FILE = replace(OUTPUT_DIRECTORY, help="The file to write.")

ORGAN = Parameter("organ", str, "One of the model's organs.", None)
JOBS = Parameter("jobs", int, "The number of cores to use (all).", None)
OVERWRITE = Parameter("overwrite", bool, "Replace existing results that differ.", False)
ALLOW_OVERLAP = Parameter("allow_overlap", bool, "Accept patients on both sides of a split.", False, "Evaluation")
SEED = Parameter("seed", int, "The seed of every random choice (0).", 0, "Evaluation")
FOLDS = Parameter(
    "folds",
    str,
    "A column of fold numbers, a pattern of train/val/test columns, or CLAM's split files.",
    None,
    "Evaluation",
)

TRAINING = OptionGroup("training", TrainingOptions)
EXTRACTION = OptionGroup("extraction", ExtractionConfig)
SHEET_OPTIONS = OptionGroup("sheet_options", SheetOptions)
SHEET_OPTIONS_BUT_ORGAN = replace(SHEET_OPTIONS, exclude=("organ",))  # for commands whose `organ` is the model's

DEMO = Command(
    "demo",
    "Run the whole pipeline on synthetic slides that it draws itself.",
    "-o evoslide-demo",
    arguments=[replace(OUTPUT_DIRECTORY, default=Path("evoslide-demo"))],
    options=[JOBS],
)
CHECK = Command(
    "check",
    "Account for every row and file. Reads no pixels and changes nothing.",
    "features/ sheet.xlsx --label subtype",
    arguments=[SOURCE, SHEET],
    groups=[SHEET_OPTIONS, replace(EXTRACTION, only=("encoder", "slide_mpp", "read_timeout"))],
)
EMBED = Command(
    "embed",
    "Write one bag of tile features for each slide.",
    "slides/ -o features/",
    arguments=[Parameter("slides", Path, "A slide, or a directory of slides.", metavar="SLIDES"), OUTPUT_DIRECTORY],
    options=[
        Parameter("sheet", Path, "A sheet whose mpp column fills in missing scales.", None),
        Parameter("shard", str, "Embed only part I of N, written I/N, for job arrays.", None, metavar="I/N"),
        Parameter("dry_run", bool, "Count tiles, estimate time and disk space, and write nothing.", False),
        JOBS,
        replace(OVERWRITE, help="Replace bags that were made from other slides or under other settings."),
        Parameter(
            "encoder",
            list[str],
            "A name from `evoslide encoders`, a timm id or a directory (densenet121). Repeat it for several encoders, "
            "each with a subdirectory.",
            None,
            section="Slides",
            metavar="NAME",
        ),
        Parameter("weights", list[Path], "Local weights for each encoder, in the same order.", None, "Slides", "PATH"),
    ],
    groups=[replace(EXTRACTION, exclude=("encoder", "weights")), replace(SHEET_OPTIONS, only=("id", "worksheet"))],
)
FIT = Command(
    "fit",
    "Train a code and a classifier, score them on held-out patients, and write a report.",
    "slides/ sheet.csv -o study/",
    arguments=[SOURCE, SHEET, OUTPUT_DIRECTORY],
    options=[FOLDS, SEED, ALLOW_OVERLAP, JOBS, OVERWRITE],
    groups=[TRAINING, SHEET_OPTIONS, EXTRACTION],
)
QUERY = Command(
    "query",
    "Predict each slide's class, and find the most similar archived cases.",
    "study/ new.svs -o pages/",
    arguments=[MODEL, SOURCE],
    options=[
        Parameter("top", int, "The number of nearest cases.", 5),
        ORGAN,
        Parameter("sheet", Path, "A sheet with the slides' organs, patients and hospitals.", None),
        replace(OUTPUT_DIRECTORY, help="Write a page for each slide to this directory.", default=None),
        Parameter("other_hospitals", bool, "Match only cases from other hospitals.", False),
        Parameter("same_patient", bool, "Also match the slide itself and its patient.", False),
        Parameter(
            "region",
            tuple[float, float, float, float],
            "Also find the tiles most like this rectangle: x, y, width and height in level-0 pixels.",
            None,
            metavar="X Y W H",
        ),
        Parameter("explain", str, "The class that the heat map shows.", None),
        JOBS,
    ],
    groups=[SHEET_OPTIONS_BUT_ORGAN, EXTRACTION],
)
EVALUATE = Command(
    "evaluate",
    "Score a frozen model on an external cohort.",
    "study/ outside/ outside.csv -o outside-study/",
    arguments=[MODEL, SOURCE, SHEET, OUTPUT_DIRECTORY],
    options=[
        replace(ORGAN, help="One of the model's organs, or the sheet's column of organs."),
        replace(ALLOW_OVERLAP, help="Accept cases that overlap the training set."),
        JOBS,
        OVERWRITE,
    ],
    groups=[SHEET_OPTIONS_BUT_ORGAN, EXTRACTION],
)
ADD = Command(
    "add",
    "Add slides to the archive. Predictions do not change.",
    "study/ new-slides/ new.csv",
    arguments=[
        MODEL,
        SOURCE,
        Parameter("sheet", Path, "Their labels, patients, hospitals and organs.", None, metavar="[SHEET]"),
    ],
    options=[ORGAN, JOBS],
    groups=[SHEET_OPTIONS_BUT_ORGAN, EXTRACTION],
)
REMOVE = Command(
    "remove",
    "Remove cases from the model file.",
    "study/ S001 S002",
    arguments=[MODEL, Parameter("ids", list[str], "Slide ids.", metavar="ID...")],
)
EXPORT = Command(
    "export",
    "Write the archive's codes as .csv or .parquet, or a model that can be shared.",
    "study/ -o codes.csv",
    arguments=[MODEL, OUTPUT_FILE],
    options=[Parameter("shareable", bool, "Write a model with no cases in it.", False), ORGAN, OVERWRITE],
)
COMPARE = Command(
    "compare",
    "Run the two papers' experiments on a cohort.",
    "features/ sheet.csv -o experiments/ --only selection",
    arguments=[SOURCE, SHEET, OUTPUT_DIRECTORY],
    options=[
        Parameter("full", bool, "Use the papers' own budgets.", False),
        Parameter("only", list[str], "selection, oken, pooling, or one experiment's name. May be repeated.", ()),
        Parameter("repeats", int, "Repeats of the selection experiment (7; 31 with --full).", None),
        Parameter("outside", tuple[Path, Path], "An external cohort's input and sheet.", None, metavar="INPUT SHEET"),
        Parameter("vim", Path, "A directory of Vim features of the same slides.", None),
        FOLDS,
        SEED,
        ALLOW_OVERLAP,
        JOBS,
        OVERWRITE,
    ],
    groups=[
        replace(
            TRAINING, only=("runs", "evaluations", "fine_evaluations", "generations", "epochs", "outlines", "tumour")
        ),
        SHEET_OPTIONS,
        EXTRACTION,
    ],
)
TUMOUR = Command(
    "tumour",
    "Train a classifier of tumour tiles, for `fit --tumour`.",
    "labelled-tiles/ -o tumour.evoslide",
    arguments=[
        replace(
            SOURCE, help="Slides or bags, with --outlines; or a directory with one subdirectory of images per class."
        ),
        OUTPUT_FILE,
    ],
    options=[
        Parameter("outlines", Path, "A directory of tumour annotations, named <slide id>.geojson.", None),
        Parameter("tumour_classes", str, "The annotation classes that are tumour, separated by commas.", None),
        Parameter("normal", list[str], "The name of a directory of tiles without tumour. May be repeated.", ()),
        JOBS,
        OVERWRITE,
    ],
    groups=[EXTRACTION],
)
