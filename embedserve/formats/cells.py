"""What one cell of text holds: a number, a vector, or neither."""

import re
from collections import Counter
from collections.abc import Iterable

from embedserve.formats.source import Field, Kind

PADDING = " \t\"'\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}"
NUMBER = re.compile(
    r"[-+\N{MINUS SIGN}]?((\d+(\.\d*|,\d+)?|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE
)
# "1 234,5" and "1,234.5" are one number each, never a vector.
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,.'\s])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
LOST_CELL = re.compile(r"#N/A|#NAME\?|#[A-Z/0]+!")  # a spreadsheet's errors

# As Python, NumPy, Spark and PostgreSQL print a list.
_BRACKETED = re.compile(
    r"(?:\w+\()?\[+([^\[\]]*|.*)\]+(?:,\s*dtype=\w+)?\)?|\{(.*)\}|\w*\((.*,.*)\)", re.DOTALL
)
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")  # NumPy 2 prints the elements of a list so
_ONE_ID = re.compile(r"((^|[-_. ])(?i:id|key)|[a-z](Id|ID|Key))$")
_COMMA_AND_SPACE = re.compile(r",\s")


def elements(cell: str) -> list[str]:
    """The texts of a vector's elements. Between other separators, a comma marks decimals."""
    cell = cell.strip(PADDING)
    if match := _BRACKETED.fullmatch(cell):
        cell = match[match.lastindex or 0]
    if "np." in cell:
        cell = _NUMPY_SCALAR.sub(r"\1", cell)
    parts = cell.replace(";", " ").replace("|", " ").split()
    if "," in cell and (len(parts) == 1 or _COMMA_AND_SPACE.search(cell)):
        return cell.replace(", ", ",").split(",")
    return parts


def is_number(cell: str) -> bool:
    cell = cell.strip(PADDING)
    return bool(NUMBER.fullmatch(cell) or GROUPED.fullmatch(cell))


def is_vector(cell: str) -> bool:
    """In brackets, a damaged vector counts too, so that it is refused for its real fault."""
    cell = cell.strip(PADDING)
    if is_number(cell):
        return False
    numbers = [NUMBER.fullmatch(each.strip(" \n[]'")) for each in elements(cell)[:8]]
    if _BRACKETED.fullmatch(cell) or cell.startswith(("[", "tensor([")):
        return any(numbers)
    return len(numbers) > 1 and all(numbers)


def text_field(name: str, sample: Iterable[str]) -> Field:
    """A column of text, judged by its first cells."""
    cells = [cell.strip(PADDING) for cell in sample]
    numbers = [cell for cell in cells if is_number(cell)]
    vectors = [elements(cell) for cell in cells if is_vector(cell)]
    words = sum(map(bool, cells)) - len(numbers) - len(vectors)
    # Beside "1,2,3", the cell "100,200,300" is a vector too.
    dims = set(map(len, vectors))
    scalars = sum(len(elements(number)) not in dims - {1} for number in numbers)
    if len(vectors) > scalars and len(vectors) >= words:
        if _ONE_ID.search(name):  # such as "12 34"
            return Field(name, "text", "text")
        ((dim, _),) = Counter(map(len, vectors)).most_common(1)
        is_whole = all(each.strip(" \n-").isdecimal() for vector in vectors for each in vector)
        return Field(name, "integer" if is_whole else "float", "text", (dim,))
    kind: Kind = "integer" if all(map(_is_whole, numbers)) else "float"
    # Among titles, "1984" does not make a column of numbers.
    return Field(name, kind if numbers and len(numbers) >= words else "text", "text")


def _is_whole(number: str) -> bool:
    try:
        return float(number.replace(",", ".").replace("\N{MINUS SIGN}", "-")).is_integer()
    except ValueError:  # it has thousands separators
        return True
