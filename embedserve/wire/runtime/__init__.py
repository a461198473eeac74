"""How a client waits and does its I/O: on threads, or on an event loop."""
