"""An engine behind its two ports."""
