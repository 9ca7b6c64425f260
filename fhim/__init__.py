"""Group FHIM: sparse, factorized interactions between groups of columns."""

from typing import TYPE_CHECKING

from data_pipeline.errors import exports
from fhim.groups import read_gmt

if TYPE_CHECKING:
    from fhim.estimators import GroupFHIMClassifier, GroupFHIMClassifierCV, GroupFHIMRegressor, GroupFHIMRegressorCV
    from fhim.runs import load

__all__ = [
    "GroupFHIMClassifier",
    "GroupFHIMClassifierCV",
    "GroupFHIMRegressor",
    "GroupFHIMRegressorCV",
    "load",
    "read_gmt",
]
__getattr__ = exports(__name__, load="runs", **dict.fromkeys(__all__[:4], "estimators"))
