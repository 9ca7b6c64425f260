"""Table2Graph: one learned graph over a table's columns, under a graph neural network."""

from typing import TYPE_CHECKING

from data_pipeline.errors import exports
from t2g.options import ModelOptions

if TYPE_CHECKING:
    from t2g.estimators import Table2GraphClassifier, Table2GraphRegressor, load
    from t2g.model.network import Network
    from t2g.model.table2graph import Table2GraphNetwork
    from t2g.training.module import Table2GraphModule

__all__ = [
    "ModelOptions",
    "Network",
    "Table2GraphClassifier",
    "Table2GraphModule",
    "Table2GraphNetwork",
    "Table2GraphRegressor",
    "load",
]
__getattr__ = exports(
    __name__,
    Network="model.network",
    Table2GraphNetwork="model.table2graph",
    Table2GraphModule="training.module",
    Table2GraphClassifier="estimators",
    Table2GraphRegressor="estimators",
    load="estimators",
)
