"""The whole system in one process, under faults, from one seed. See docs/simulation.md."""
