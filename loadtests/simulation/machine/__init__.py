"""What the product runs on: time, event loops, threads, a network and a disk."""
