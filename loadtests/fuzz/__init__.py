"""Fuzz targets. `python -m loadtests.fuzz` runs them under atheris, and the tests from a seed."""
