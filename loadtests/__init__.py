"""Benchmarks. Run one as `python -m loadtests.NAME`; it prints tables and writes them as JSON."""
