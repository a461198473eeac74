"""A real Prometheus scrapes a loaded server and its follower, and answers every query."""

import json
import re
import subprocess
import urllib.parse
import urllib.request
from contextlib import suppress

import numpy as np
import pytest
import yaml

from embedserve import Client, Error
from embedserve.cluster.local import LocalServer
from loadtests.durability.victim import wait_until
from tests.deploy.tools import DEPLOY, find, run
from tests.support.checks import Scrape
from tests.support.patience import PATIENT_SERVE

CONFIG = DEPLOY / "prometheus" / "prometheus.yml"
RULES = yaml.safe_load(CONFIG.with_name("alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())["panels"]
# No shard need have taken a snapshot yet.
MAY_BE_EMPTY = {"Age of the last snapshot"}
# Prometheus gives a scrape no longer than the interval.
INTERVAL = "3s"


class Prometheus:
    def __init__(self, address, primary, follower):
        self._address, self._primary, self._follower = address, primary, follower
        self._query_time = None
        self._direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with self._direct.open(url, timeout=30) as response:
            return json.load(response)["data"]

    def query(self, text):
        target = self._follower if "embedserve_follower" in text else self._primary
        text = text.replace("$instance", target).replace("$__rate_interval", "1m")
        at = {"time": self._query_time} if self._query_time else {}
        return self.get("query", query=text, **at)["result"]

    def pin_to_latest_scrape(self):
        """Later queries are answered as of that scrape, whatever becomes of the next ones.

        A scrape that times out marks every series stale, which empties the panels of gauges.
        """
        latest = f'timestamp(up{{instance="{self._primary}"}})'
        for result in self.get("query", query=latest)["result"]:
            self._query_time = result["value"][1]

    def unknown_names(self, query):
        """The metrics that the query names and no series has, and the labels that those lack."""
        query = re.sub(r'"[^"]*"|\[[^]]*\]', "", query)
        lists = r"\{[^}]*\}|\b(?:by|on) \([^)]*\)"
        labels = set(re.findall(r"\w+", " ".join(re.findall(lists, query)))) - {"by", "on"}
        words = re.findall(r"\b[a-z_]\w*\b(?!\()", re.sub(lists, "", query))
        metrics = set(words) - {"and", "or", "unless", "sum", "avg", "max", "offset", "group_left"}
        assert metrics
        unknown = set()
        for metric in metrics:
            known = self.get("labels", **{"match[]": metric})
            unknown |= labels - set(known) if known else {metric}
        return unknown


@pytest.fixture(scope="module")
def load(server):
    """Each call moves every kind of series that a healthy server has."""
    with Client(server.address) as client:
        client.create_table("monitored-v1", 8)
        client.publish("monitored", {"monitored": "monitored-v1"}, keep=0)
        table = client.table("monitored")

        def load():
            table.add(np.arange(300) % 100, np.ones((300, 8)))
            table.get(np.arange(120))
            with suppress(Error):
                client.table("absent")

        load()
        yield load
        client.drop_table(table.name)


@pytest.fixture(scope="module")
def follower(server):
    flags = "--follow", server.address, "--follow-tables", "monitored"
    with LocalServer(*flags, "--shards", "1", "--in-memory", command=PATIENT_SERVE) as follower:
        yield follower


@pytest.fixture(scope="module")
def prometheus(server, follower, load, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    config = yaml.safe_load(CONFIG.read_text())
    config["global"] = {"scrape_interval": INTERVAL, "evaluation_interval": INTERVAL}
    config["rule_files"] = [str(CONFIG.with_name(name)) for name in config["rule_files"]]
    targets = [server.metrics_address, follower.metrics_address]
    config["scrape_configs"][0]["static_configs"][0]["targets"] = targets
    (folder / CONFIG.name).write_text(yaml.safe_dump(config))
    flags = [f"--config.file={folder / CONFIG.name}", f"--storage.tsdb.path={folder}"]
    command, log = [find("prometheus"), *flags, "--web.listen-address=127.0.0.1:0"], folder / "log"
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            wait_until(lambda: "Server is ready" in log.read_text(), "Prometheus is ready")
            address = re.findall(r'"Listening on" address=(\S+)', log.read_text())[0]
            prometheus = Prometheus(address, *targets)
            rising = (
                'rate(embedserve_rows_read_total{table="monitored", instance="$instance"}[1m]) > 0'
            )

            def has_a_complete_scrape():
                load()
                prometheus.pin_to_latest_scrape()
                counts = [len(prometheus.query(q)) for q in (rising, "embedserve_shard_up == 1")]
                return counts == [3, 4]  # the follower has a shard too

            wait_until(has_a_complete_scrape, "all shards have answered, and rates are known")
            yield prometheus
        finally:
            process.kill()


def test_the_metrics_pass_promtools_lint(server, follower, load):
    for each in (server, follower):
        run("promtool", "check", "metrics", input=Scrape(each).text)


def test_the_manual_has_every_metric_and_alert(server, follower, load):
    page = (DEPLOY.parent / "docs/monitoring.md").read_text()
    types = re.findall(
        r"^# TYPE embedserve_(\w+)", Scrape(server).text + Scrape(follower).text, re.M
    )
    names = {*types, *(rule["alert"].removeprefix("Embedserve") for rule in RULES)}
    assert len(names) > 40
    assert not {name for name in names if f"`{name}`" not in page}


def test_of_several_addresses_the_one_that_is_read_tells_what_it_does(server, follower, load):
    def tells_of_the_follower():
        """On a busy machine, a client may rightly move on to the primary."""
        with Client(f"{follower.address},{server.address}") as client:
            table = client.table("monitored")
            table.get([777])
            names = [process.name for process in client.activity().processes]
            keys = [each.key for each in table.hot_keys().keys]
            shares = table.hot_keys(pushed=True).shard_shares
        return (names, keys, len(shares)) == (["0", "gateway"], [777], 3)

    wait_until(tells_of_the_follower, "the follower tells what it does", timeout_s=90)


def test_the_configuration_and_the_alerts_pass_their_own_tests():
    cases = CONFIG.with_name("alerts_test.yml")
    run("promtool", "check", "config", CONFIG)
    run("promtool", "test", "rules", cases)
    assert set(re.findall(r"alertname: (\w+)", cases.read_text())) == {r["alert"] for r in RULES}


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_a_panel_has_data(prometheus, panel):
    for target in panel["targets"]:
        assert not prometheus.unknown_names(target["expr"])
        results = prometheus.query(target["expr"])
        assert results or panel["title"] in MAY_BE_EMPTY
        legend = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
        assert all(legend <= result["metric"].keys() for result in results)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_an_alert_runs_on_series_that_exist(prometheus, rule):
    assert not prometheus.unknown_names(rule["expr"])
    prometheus.query(rule["expr"])
    assert rule["alert"] in {each["name"] for each in prometheus.get("rules")["groups"][0]["rules"]}


def test_a_misspelt_name_would_be_noticed(prometheus):
    query = 'sum by (shrad) (rate(embedserve_requests_total{code="OK"}[1m])) / embedserv_table_rows'
    assert prometheus.unknown_names(query) == {"shrad", "code", "embedserv_table_rows"}
