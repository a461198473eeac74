"""The Python client, and the router that it shares with the gateway."""
