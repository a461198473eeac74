"""`convert`: moves the embeddings of a local model to tables."""

from embedserve.torch.conversion.replacing import convert

__all__ = ["convert"]
