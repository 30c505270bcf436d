"""/metrics with Debian's Prometheus, the API, the page in Chromium, and `tem top`."""

import json
import re
from urllib.parse import quote

import pytest

from support.burst_monitor import start_burst_monitor
from support.frames import build_udp_frame
from support.programs import ROOT, Controller, parse_json_lines, run_command, run_tem, wait_until
from support.web import fetch_http, find_free_address, render_page, start_prometheus

EVENTS = """
event big when max(volume) > 1000 per dstIP hold 1h then record
event traffic show sum(volume) as bytes per srcIP every 250ms
"""
FRAMES = [build_udp_frame(volume=1200), build_udp_frame("10.0.0.7", volume=100)]
HOST = '<img src=x id="injected">\\'


@pytest.fixture
def http_controller(processes):
    """A controller with an open incident whose packets are stored."""
    address = find_free_address()
    controller = Controller(processes, "--http", address)
    controller.http = address
    controller.add_events(EVENTS)
    start_burst_monitor(processes, FRAMES, *controller.get_host_options(HOST, "none"))
    (row,) = wait_until(lambda: controller.query("sql", "SELECT incident FROM vectors LIMIT 1"))
    controller.incident = row["incident"]
    return controller


def test_prometheus_scrapes_both_programs(processes, http_controller, scratch):
    monitor = find_free_address()
    start_burst_monitor(processes, FRAMES, "--http", monitor, "-E", EVENTS, "--recordings", scratch)
    wait_until(lambda: 'name="bytes"' in fetch_http(monitor, "/metrics")[1])
    for address in (http_controller.http, monitor):
        run_command("promtool", "check", "metrics", input=fetch_http(address, "/metrics")[1])
    rules = ROOT / "packaging/alerts.yml"
    run_command("promtool", "check", "rules", rules)
    assert all(
        name in fetch_http(http_controller.http, "/metrics")[1]
        for name in re.findall(r"trumpet_\w+", rules.read_text())
    )

    prometheus = start_prometheus(processes, tem=http_controller.http, tpm=monitor)

    def query_prometheus(query):
        status, body = fetch_http(prometheus, f"/api/v1/query?query={quote(query)}")
        return (
            [row["metric"] for row in json.loads(body)["data"]["result"]] if status == 200 else []
        )

    wait_until(lambda: len(query_prometheus("rate(trumpet_packets_total[10s]) > 0")) == 2)
    assert query_prometheus("trumpet_host_up")[0]["host"] == HOST
    top = query_prometheus(
        'topk by (job) (1, rate(trumpet_values_sum{event="traffic", name="bytes"}[10s]))'
    )
    assert [row["src_ip"] for row in top] == ["10.0.0.1"] * 2
    assert len(query_prometheus('trumpet_incidents_total{event="big"} == 1')) == 2
    assert len(query_prometheus('trumpet_value_max{src_ip="10.0.0.7"} >= 100')) == 2
    assert list(scratch.glob("big-*.pcapng"))


def test_series_are_capped(processes):
    address = find_free_address()
    frames = [build_udp_frame(f"10.0.0.{n}") for n in range(50)]
    start_burst_monitor(
        processes,
        frames,
        "--http",
        address,
        "--max-series",
        "40",
        "-E",
        "event e show count() as n per srcIP",
    )
    wait_until(
        lambda: re.search(
            r'refused_values_total{event="e"} [1-9]', fetch_http(address, "/metrics")[1]
        )
    )
    assert fetch_http(address, "/metrics")[1].count("\ntrumpet_values_sum{") == 10


def test_http_access_control(processes, scratch):
    result = run_tem(
        "serve",
        "--state",
        scratch / "s",
        "--listen",
        find_free_address(),
        "--http",
        "0.0.0.0:0",
        status=2,
    )
    assert "--http-token" in result.stderr
    token, address = "a-long-enough-token", find_free_address()
    (scratch / "token").write_text(token + "\r\n")
    (scratch / "token").chmod(0o600)
    Controller(
        processes, "--http", address, "--http-token", scratch / "token", "--http-name", "tem.test"
    )
    bearer = {"Authorization": f"Bearer {token}"}
    assert (
        fetch_http(address, "/")[0]
        == fetch_http(address, "/metrics", Authorization="Bearer no")[0]
        == 401
    )
    assert (
        fetch_http(address, "/", **bearer)[0]
        == fetch_http(address, "/", Host="tem.test", **bearer)[0]
        == 200
    )
    assert fetch_http(address, "/", Host="other.test", **bearer)[0] == 403
    assert fetch_http(address, "/api/hosts", "POST", **bearer)[0] == 405


def test_api_and_tem_top(http_controller):
    def query_api(path):
        status, body = fetch_http(http_controller.http, f"/api/{path}")
        assert status == 200, body
        return parse_json_lines(body)

    assert http_controller.incident in [row["incident"] for row in query_api("open")]
    assert [host["name"] for host in query_api("hosts")] == [HOST]
    assert [event["name"] for event in query_api("events?match=traf")] == ["traffic"]
    assert query_api("incidents?prefix=10.0.0.2")[0]["incident"] == http_controller.incident
    assert query_api("incidents?since=2020-01-01T09:00:00+09:00&until=2200-01-01T00:00:00%2B01:00")
    assert fetch_http(http_controller.http, "/api/incidents?since=2027-02-30")[0] == 400
    (trend,) = query_api("trend?event=big")
    assert (trend["threshold"], set(trend["values"])) == (1000, {None, 1200})
    # An open incident's row may be updated between the two requests.
    wait_until(
        lambda: (
            query_api(f"show?incident={http_controller.incident}")
            == http_controller.query("show", http_controller.incident)
        )
    )
    assert fetch_http(http_controller.http, f"/api/packets?incident={http_controller.incident}")[
        1
    ].startswith("\n\r\r\n")
    invalid_paths = ("show?incident=x", "show?incident=999", "trend?event=none", "nothing")
    assert [fetch_http(http_controller.http, f"/api/{path}")[0] for path in invalid_paths] == [
        400,
        404,
        404,
        404,
    ]

    screen = http_controller.run_tem("top").stdout
    assert f"#{http_controller.incident} open" in screen
    assert "█│ peak 1200, threshold 1000" in screen or "█ │ peak 1200, threshold 1000" in screen
    assert HOST in screen


def test_page_in_chromium(http_controller, scratch):
    page = render_page(http_controller.http, http_controller.incident, scratch)
    assert '<strong id="trouble" role="alert"></strong>' in page
    assert f"#{http_controller.incident} big dstIP=10.0.0.2" in page
    assert "udp 10.0.0.1:1000 &gt; 10.0.0.2:2000" in page
    assert f'href="api/packets?incident={http_controller.incident}"' in page
    assert "the dashed threshold is 1k" in page
    assert page.count("<canvas") == 6  # two for each plot
    assert "&lt;img src=x" in page
    assert "<img" not in page
