"""The modules, and how their forward reads rows."""
