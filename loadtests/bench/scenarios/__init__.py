"""One function a scenario. It takes the `Bench`, and by name the fixtures that it needs."""
