"""Following a primary: what a follower asks of it, and what it makes of the answers."""
