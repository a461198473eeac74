"""A load generator that proves, when it ends, that the server lost and invented nothing."""

from embedserve.loadtest.report import Measurement, Report, Trial
from embedserve.loadtest.run import run
from embedserve.loadtest.settings import Settings
from embedserve.loadtest.shape import SHIPPED_SHAPES, Shape, TableShape, load_shape
from embedserve.loadtest.workloads import WORKLOADS

__all__ = [
    "SHIPPED_SHAPES",
    "WORKLOADS",
    "Measurement",
    "Report",
    "Settings",
    "Shape",
    "TableShape",
    "Trial",
    "load_shape",
    "run",
]
