import json
import logging

import pytest

from embedserve import InvalidArgument
from embedserve.cli.logs import LineFormatter
from embedserve.server.config import load_config
from embedserve.server.rpc.access import load_access
from embedserve.wire.addresses import Address
from tests.support.authority import Authority

SECRET = "s3cret-s3cret-s3cret"


def access(**flags):
    return load_access(load_config(flags, environment={}))[0]


@pytest.fixture
def tls(tmp_path):
    cert, key = Authority(tmp_path, "authority").issue("localhost")
    return {"tls_cert": cert, "tls_key": key}


def test_leaving_loopback_needs_tls_and_identities_or_an_explicit_flag(tls):
    wide, tokens = {"listen": "0.0.0.0:1"}, {"tokens": f"read:{SECRET}"}
    for too_little in ({}, tls, tokens):
        with pytest.raises(InvalidArgument, match="--insecure"):
            access(**wide, **too_little)
    for enough in ({"insecure": True}, tls | tokens, tls | {"tls_client_ca": tls["tls_cert"]}):
        access(**wide, **enough)
    with pytest.raises(InvalidArgument, match="--insecure"):
        access().check_exposure(Address("192.0.2.1", 0))  # as a shard on another node would


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (SECRET, "entry 1: expected ROLE:TOKEN"),
        (f"{SECRET}:read", "expected ROLE:TOKEN"),
        (f"read:{SECRET},admin:short", "entry 2: a token must be at least 16"),
        (f'read:"{SECRET}"', "unquoted"),
        (f"read:{SECRET},admin:{SECRET}", "given twice"),
        ("# nothing", "holds no token"),
        ([f"read:{SECRET}"], "expected one string"),
    ],
)
def test_bad_tokens_are_named_by_place_and_never_repeated(tokens, message):
    with pytest.raises(InvalidArgument, match=message) as caught:
        access(tokens=tokens)
    assert SECRET not in str(caught.value)


def test_no_setting_shows_a_token():
    config = load_config({"tokens": f"read:{SECRET}"}, environment={})
    assert SECRET not in repr((config, load_access(config)))


def test_bad_tls_files(tls, tmp_path):
    _, other_key = Authority(tmp_path, "other").issue("elsewhere")
    for changes, message in [
        ({"tls_key": None}, "both --tls-cert and --tls-key"),
        ({"tls_key": other_key}, "KEY_VALUES_MISMATCH"),
        ({"tls_cert": tmp_path / "absent"}, "cannot read"),
        ({"tls_client_ca": other_key}, "client CA must be certificates"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            access(**tls | changes)


def test_sizes_take_units():
    assert load_config({"max_reply_bytes": "1GiB"}, environment={}).limits.max_reply_bytes == 2**30
    with pytest.raises(InvalidArgument, match="--max-reply-bytes: expected a size"):
        load_config({"max_reply_bytes": "plenty"}, environment={})


def test_an_event_is_one_line_whatever_it_holds():
    fault = ValueError("two\nlines \x1b[2J")
    record = logging.makeLogRecord({"msg": "failed", "levelname": "ERROR"})
    record.exc_info = ValueError, fault, None
    text, as_json = (LineFormatter(as_json=choice).format(record) for choice in (False, True))
    assert text.isprintable()
    assert text.endswith(r"ERROR failed\nValueError: two\nlines \x1b[2J")
    assert json.loads(as_json)["message"].endswith(str(fault))
