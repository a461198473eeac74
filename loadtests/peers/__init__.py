"""What embedserve is measured against."""
