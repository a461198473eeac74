"""How the results of a load test are shown: in a terminal, and as a page."""
