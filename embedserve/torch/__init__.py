"""torch modules whose rows live on a server: forward reads them, and backward trains them."""

from embedserve.torch.embedding import Embedding
from embedserve.torch.embedding_bag import EmbeddingBag
from embedserve.torch.job import Job

__all__ = ["Embedding", "EmbeddingBag", "Job"]
