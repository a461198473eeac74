"""One table's rows, and what each operation does to them."""
