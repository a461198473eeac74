"""torch modules whose rows live on a server: forward reads them, and backward trains them."""

from embedserve.core.installation import advising_to_install

with advising_to_install("embedserve.torch", "run `pip install torch`"):
    from embedserve.torch.collections import EmbeddingBagCollection, EmbeddingCollection
    from embedserve.torch.conversion import convert
    from embedserve.torch.job import Job
    from embedserve.torch.modules.embedding import Embedding
    from embedserve.torch.modules.embedding_bag import EmbeddingBag

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "Job",
    "convert",
]
