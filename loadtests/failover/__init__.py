"""Reads from a follower and its primary, while either is killed, frozen or repartitioned."""
