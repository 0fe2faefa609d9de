"""The class that a binary heat map shows evidence for."""

import pytest

from evoslide.inference.evidence import choose_explained_output
from evoslide.tasks.positive_class import find_positive_class

POSITIVE_AND_NEGATIVE_NAMES = """
MUT|WT; mutant|wild-type; Mutated|WildType; IDH-mutant|IDH-wildtype; BRAF V600E|BRAF wild type; KRASmut|KRASwt
BRAF_MUT|BRAF_WT; IDHmut|IDHwt; altered|unaltered; MSI-H|MSS; MSI|MSS; MSIMUT|MSS; MSI-H|MSI-L; MSI-H|MSI-L/MSS
MSIH|nonMSIH; MSI-H|non-MSI-H; dMMR|pMMR; MMR deficient|MMR proficient; unstable|stable; HRD|HRP; loss|retained
1|0; 1.0|0.0; 1|-1; 10|2; 2|1; N1|N0; pN+|pN0; grade 3|grade 1; stage IV|stage II; >=50%|<50%; >10|<=10
yes|no; Y|N; TRUE|FALSE; T|F; T|N; positive|negative; Pos|Neg; ER+|ER-; HER2 +ve|HER2 -ve; HPV(+)|HPV(-); +|-
EGFR positive|EGFR negative; present|absent; case|control; tumour|normal; Primary Tumor|Solid Tissue Normal
cancer|normal; LUAD|normal; malignant|benign; carcinoma|stroma; abnormal|normal; diseased|healthy
tumor|no tumor; tumour|tumour-free; metastasis|no_metastasis; cancerous|noncancerous; cancer|non-neoplastic
high|low; TMB-H|TMB-L; High grade|Low grade; low grade|normal; HER2-low|HER2-0; GBM|LGG; Dead|Alive
Basal|non-Basal; Luminal|NotLuminal; responder|nonresponder; R|NR; MGMT methylated|MGMT unmethylated
with LVI|without LVI; triple-negative|non-triple-negative; non-wildtype|wildtype; non-small cell cancer|normal
HER2 amplified|HER2 not amplified; 1p/19q codeleted|1p/19q non-codeleted; 1 - mutant|2 - wild type
LUAD|other; Basal|rest; MMR-D|MMR-P; Detected|Not detected; deleted|diploid
"""
PAIRS = [pair.split("|") for line in POSITIVE_AND_NEGATIVE_NAMES.strip().splitlines() for pair in line.split("; ")]


@pytest.mark.parametrize(("positive", "negative"), PAIRS)
def test_positive_class_is_explained_in_either_order_and_for_either_prediction(positive, negative):
    for class_names in ([positive, negative], [negative, positive]):
        for predicted in class_names:
            assert class_names[choose_explained_output(class_names, predicted, None)] == positive


@pytest.mark.parametrize("class_names", [("LUAD", "LUSC"), ("ductal", "lobular"), ("肺", "胃"), ("?", "??")])
def test_second_class_is_positive_when_the_names_do_not_decide(class_names):
    assert find_positive_class(class_names) == find_positive_class(class_names[::-1]) == 1


def test_requested_class_overrides_the_positive_class():
    assert choose_explained_output(["MUT", "WT"], "MUT", "wt") == 1
