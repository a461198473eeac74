"""The rules of naming that a new RPC must keep."""

import re
from pathlib import Path

from embedserve.wire.addresses import CAPABILITIES, DESCRIPTORS, SERVICES


def test_no_two_services_have_a_method_of_the_same_name():
    """Handlers, roles and metrics all go by the bare name."""
    assert len(DESCRIPTORS) == sum(len(service.methods) for service in SERVICES.values())


def test_the_proto_explains_each_capability_once():
    proto = (Path(__file__).parents[2] / "protos/embedserve/v1/cluster.proto").read_text()
    comment = re.search(r"(?:  //.*\n)+  repeated string capabilities", proto)[0]
    assert sorted(re.findall(r"//   (\w+)  ", comment)) == sorted(CAPABILITIES)
