"""What rankers can ask of today's server, asked of the released one."""

import pytest

from embedserve import Client, FailedPrecondition
from tests.support.in_process import InProcessServer


@pytest.mark.parametrize("direct", [True, False])
def test_new_calls_are_refused_and_it_passes_for_a_primary(released_server, direct):
    addresses = [released_server.address, released_server.address.replace("127.0.0.1", "localhost")]
    with Client(addresses, direct=direct, max_staleness_s=1) as client:
        table = client.create_table("ranked", 1)
        table.set([1], [[2]])
        assert client.get_many({"ranked": [1]}, return_version=True)[1] == {"ranked": 0}
        for call, capability in [
            (lambda: table.top_k([1]), "top_k"),
            (lambda: next(table.changes()), "changes"),
            (lambda: client.publish("model", {"live": "ranked"}), "publish"),
            (lambda: client.rollback("model"), "publish"),
        ]:
            with pytest.raises(FailedPrecondition, match=f"has no {capability};"):
                call()
        assert table.get([1]).tolist() == [[2]]
        table.drop()


def test_it_cannot_be_followed(released_server):
    with pytest.raises(FailedPrecondition, match="too old to be followed"):
        InProcessServer(follow=released_server.address)
