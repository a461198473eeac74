"""Today's torch modules on the released server, where a member has a writer for each table."""

import pytest
from torch import tensor

from embedserve import SGD, Client, FailedPrecondition
from embedserve.torch import EmbeddingBagCollection, Job


@pytest.mark.parametrize("place", [{}, {"group": "job", "rank": 0, "world_size": 1}])
def test_a_job_trains_on_the_released_server(released_server, place):
    with Client(released_server.address) as client:
        tables = [
            client.create_table(f"job-{n}", 1, optimizer=SGD(1), deterministic=True)
            for n in range(2)
        ]
        with Job(**place) as job:
            collection = EmbeddingBagCollection(tables, job)
            for _ in range(2):
                sum(collection({table.name: tensor([[1]]) for table in tables}).values()).backward()
            with pytest.raises(FailedPrecondition, match="has no lr"):
                job.optimizer()
        assert [(table.get(1), table.groups()) for table in tables] == [(-2, [])] * 2
        for table in tables:
            table.drop()
