"""Tables to and from files: safetensors, Parquet, NumPy, CSV, and torch state dicts (in only)."""

from embedserve.formats.exporting import Exported, export_table
from embedserve.formats.importing import Imported, ImportMode, import_table
from embedserve.formats.source import Format, Reading

__all__ = [
    "Exported",
    "Format",
    "ImportMode",
    "Imported",
    "Reading",
    "export_table",
    "import_table",
]
