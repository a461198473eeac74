"""A request's way in and out, on either port: access, limits and streams."""
