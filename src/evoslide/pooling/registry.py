"""The pooling types, by the name that configs and model files use."""

from evoslide.pooling.attention import AttentionPooling
from evoslide.pooling.focal import FocalPooling
from evoslide.pooling.mean import MeanPooling
from evoslide.pooling.pooling import Pooling

POOLINGS: dict[str, type[Pooling]] = {
    pooling.name: pooling for pooling in (MeanPooling, FocalPooling, AttentionPooling)
}
