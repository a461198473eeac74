"""What is measured, as Prometheus families."""
