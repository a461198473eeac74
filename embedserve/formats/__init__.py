"""Tables to and from files: safetensors, Parquet, NumPy, text, and torch state dicts (in only)."""

from embedserve.formats.exporting import Exported, export_table
from embedserve.formats.importing import Imported, ImportMode, ImportPlan, import_table
from embedserve.formats.source import Format, Reading
from embedserve.formats.summary import FileSummary

__all__ = [
    "Exported",
    "FileSummary",
    "Format",
    "ImportMode",
    "ImportPlan",
    "Imported",
    "Reading",
    "export_table",
    "import_table",
]
