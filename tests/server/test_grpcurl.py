"""Every `grpcurl` line of the README and the docs, in order, against a real server."""

import json
import re
import shlex

import pytest

from embedserve.wire.addresses import DEFAULT_ADDRESS
from tests.deploy.tools import ROOT, run


def commands(page):
    text = page.read_text().replace("\\\n", "")
    lines = re.findall(r"^\s*(?:\$ )?(grpcurl .*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.fixture
def replies(server, client):
    """Runs a page's commands, and gives the last reply of each method."""
    before = {table.name for table in client.list_tables()}

    def replies(page):
        printed = {}
        for command in commands(page):
            assert DEFAULT_ADDRESS in command, "it would not go to the test's server"
            words = [server.address if word == DEFAULT_ADDRESS else word for word in command]
            printed[command[-1].split("/")[-1]] = run(*words).stdout
        return printed

    yield replies
    for name in {table.name for table in client.list_tables()} - before:
        client.drop_table(name)


def test_the_readme_reads_back_what_it_pushed_and_the_docs_go_on_from_there(replies):
    (result,) = json.loads(replies(ROOT / "README.md")["Lookup"])["results"]
    assert any(result["rows"])
    for page in sorted(ROOT.glob("docs/*.md")):
        replies(page)
