"""The model variants that OKEN's tables and the table of poolings compare, and what each requires."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from evoslide.data.case_table import LabelledCaseTable
from evoslide.experiments.catalogue import POOLING_EXPERIMENT
from evoslide.experiments.trials import TrialKey
from evoslide.heads.head import HEADS
from evoslide.io.slide_features import SlideFeatures
from evoslide.training.config import TrainingConfig
from evoslide.training.options import AUTO_POOLINGS, TrainingOptions
from evoslide.utils import extras

# Names of feature sets, in trial keys and bag directories. The others are "<encoder> <magnification>".
MAIN_SET, VIM_SET, EXTERNAL_SET = "main", "vim", "outside"
BACKBONES = ("densenet121", "mobilenetv2", "efficientnet-b0", "resnet50", "inceptionv3", "dino-vits16")
MPP_BY_MAGNIFICATION = {"10x": 1.0, "2.5x": 4.0}
OKEN_VARIANT, AUGMENTED_VARIANT = "OKEN", "Aug"

type CasesBySet = Mapping[str, Mapping[str, LabelledCaseTable]]  # by feature set, then organ


@dataclass(frozen=True)
class Variant:
    name: str
    head: str
    feature_set: str = MAIN_SET
    method: str = "project"
    augment: bool = True
    magnification: str = ""  # set only in tables that compare magnifications
    pooling: str | None = None  # set only in the table of poolings, whose variants have the default preset

    @property
    def title(self) -> str:
        """The value of a table's `variant` column."""
        return f"{self.name} {self.magnification}".strip()

    def create_config(self, options: TrainingOptions, feature_count: int) -> TrainingConfig:
        """Resolve `options` with this variant's method, head and augmentation."""
        options = replace(options, method=self.method, head=self.head, augment=self.augment)
        if self.pooling:
            options = TrainingOptions(self.method, pooling=self.pooling, head=self.head, epochs=options.epochs)
        if self.method == "full":
            options = replace(options, outlines=None, tumour=None)
        return TrainingConfig.from_options(options, feature_count)

    def get_trial_key(self, organ: str, split_name: str) -> TrialKey:
        """Return a key that omits `name`, so that tables share the trials of equal variants."""
        return self.pooling or "oken", self.feature_set, self.method, self.head, int(self.augment), organ, split_name


def list_variants(main_features: SlideFeatures) -> dict[str, list[Variant]]:
    """Return the variants of each experiment. `main_features` are reused where their encoder and scale match."""
    head = "cnn1d" if main_features.has_tiles else "logistic"

    def get_set_name(encoder: str, magnification: str = "10x") -> str:
        is_main = (encoder, MPP_BY_MAGNIFICATION[magnification]) == (main_features.spec.encoder, main_features.spec.mpp)
        return MAIN_SET if is_main else f"{encoder} {magnification}"

    def create_dino_variant(magnification: str) -> Variant:
        feature_set = get_set_name("dino-vits16", magnification)
        return Variant("Vim4Path, DINO ViT-S/16", "clam", feature_set, method="full", augment=False)

    refinements = [
        Variant("No refinement", head, method="full", augment=False),
        Variant(AUGMENTED_VARIANT, head, method="full"),
        *(Variant(method.upper(), head, method=method) for method in ("pca", "umap", "lda")),
        Variant("EA, with any views", head),
    ]
    magnifications = [
        Variant(OKEN_VARIANT, "cnn1d", get_set_name("densenet121", name), magnification=name)
        for name in MPP_BY_MAGNIFICATION
    ]
    magnifications += [replace(create_dino_variant(name), magnification=name) for name in MPP_BY_MAGNIFICATION]
    vim4path = [
        Variant(OKEN_VARIANT, head),
        create_dino_variant("10x"),
        Variant("Vim4Path, Vim", "clam", VIM_SET, method="full", augment=False),
    ]
    return {
        "backbones": [Variant(encoder, "gcnn", get_set_name(encoder)) for encoder in BACKBONES],
        "heads": [Variant(name, name) for name in HEADS],
        "refinements": refinements,
        "magnifications": magnifications,
        "vim4path": vim4path,
        "outside": [variant for variant in refinements if variant.method != "umap"],
        "inference": vim4path,
        "regression": magnifications,
        POOLING_EXPERIMENT: [
            *(Variant(name, "logistic", method="auto", pooling=name) for name in (*AUTO_POOLINGS, "auto")),
            Variant("Gated-attention MIL, all features", "mil", method="full", pooling="mean"),
        ],
    }


def find_missing_requirement(variant: Variant, cases_by_set: CasesBySet) -> str | None:
    """Return the first thing that `variant` requires and lacks, or None if it can run."""
    if variant.feature_set not in cases_by_set:
        return "a directory of Vim features (--vim)" if variant.feature_set == VIM_SET else "slides as INPUT"
    features = next(iter(cases_by_set[variant.feature_set].values())).features
    head = HEADS[variant.head]
    for library in (head.library, "umap" if variant.method == "umap" else None):
        if library and not extras.is_installed(library):
            return f"{library} (the compare extra)"
    if (head.reads_tiles or variant.pooling) and not features.has_tiles:
        return "tiles"
    if head.needs_coords:
        with features.get_bag_file(0).open() as bag:
            if bag.get_tile_layout() is None:
                return "tile coordinates"
    if variant.name == AUGMENTED_VARIANT and not features.has_views():
        return "augmented views (--views)"
    return None
