"""A client of several servers: a primary, and followers that copy it."""
