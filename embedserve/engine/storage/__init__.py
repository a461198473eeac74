"""Keeps each shard's store on disk, as a checkpoint and a log. docs/format.md gives the files."""
