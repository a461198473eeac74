"""What crashes, growth and storage cost, measured on a real server."""
