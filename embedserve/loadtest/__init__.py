"""A load generator that proves, when it ends, that the server lost and invented nothing."""

from embedserve.loadtest.report import Measurement, Report
from embedserve.loadtest.run import run
from embedserve.loadtest.settings import Settings
from embedserve.loadtest.workloads import WORKLOADS

__all__ = ["WORKLOADS", "Measurement", "Report", "Settings", "run"]
