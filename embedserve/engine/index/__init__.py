"""From keys to slots, on the host."""
