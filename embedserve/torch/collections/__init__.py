"""TorchRec's two collections, on tables."""

from embedserve.torch.collections.bags import EmbeddingBagCollection
from embedserve.torch.collections.sequences import EmbeddingCollection

__all__ = ["EmbeddingBagCollection", "EmbeddingCollection"]
