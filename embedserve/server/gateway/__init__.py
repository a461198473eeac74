"""The one address that serves the whole API, and the catalog's coordinator."""
