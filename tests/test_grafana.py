"""Each query of the Grafana dashboard, on real Prometheus that scrapes a controller."""

import json
import re
import time
from urllib.parse import urlencode

from support.frames import build_udp_frame
from support.paced_monitor import start_paced_host
from support.programs import ROOT, Controller, wait_until
from support.web import fetch_http, find_free_address, start_prometheus

DASHBOARD = json.loads((ROOT / "packaging/grafana-dashboard.json").read_text())
VARIABLES = {"job": ".*", "event": ".*", "name": "size", "__rate_interval": "5s", "__range": "1h"}
EVENTS = """
event traffic show max(volume) as size per dstIP
event seen when count() > 0 per srcIP hold 1h then install source lasting 1h, notify log
template source where srcIP = $srcIP show max(volume) as size every 100ms
"""


def substitute_variables(query):
    return re.sub(r"\$(\w+)", lambda match: VARIABLES[match[1]], query)


def test_every_query_has_data(processes):
    address = find_free_address()
    controller = Controller(processes, "--quiet", "--http", address, "--hook", "log=/bin/true")
    prometheus = start_prometheus(processes, tem=address)
    controller.add_events(EVENTS)
    start_paced_host(controller, "down", "10.0.0.3", [build_udp_frame(dst="10.0.0.3")]).stop()
    # One 10 ms window in 30 s has the large packet.
    frames = [build_udp_frame("10.0.0.7")] * 3000
    frames[300] = build_udp_frame(volume=1400)
    start_paced_host(controller, frames=frames)

    def call_api(path, **parameters):
        status, body = fetch_http(prometheus, f"/api/v1/{path}?{urlencode(parameters)}")
        assert status in (200, 503, None), f"{parameters}: {body}"
        return json.loads(body)["data"] if status == 200 else None

    def run_query(query, is_instant=True):
        now = time.time()
        times = {"time": now} if is_instant else {"start": now - 10, "end": now, "step": 1}
        data = call_api("query" if is_instant else "query_range", query=query, **times)
        return data and data["result"]

    targets = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
    assert len(targets) > 20
    for target in targets:
        query = substitute_variables(target["expr"])
        rows = wait_until(lambda: run_query(query, target.get("instant")), query)  # noqa: B023
        for label in re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", "")):
            assert all(label in row["metric"] for row in rows), query

    choices = {}
    for variable in DASHBOARD["templating"]["list"]:
        if match := re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]):
            selector = {"match[]": substitute_variables(match[1])}
            choices[variable["name"]] = call_api(f"label/{match[2]}/values", **selector)
    assert choices == {"job": ["tem"], "event": ["seen", "source", "traffic"], "name": ["size"]}

    spike = '{event="traffic", dst_ip="10.0.0.2"}'
    wait_until(lambda: run_query(f"trumpet_value_max{spike} == 1400 and trumpet_value == 100"))
    wait_until(lambda: run_query('trumpet_value_max{event="source"} == 1400'))
    assert len(run_query('{__name__="trumpet_firings_total", event=~"source.*"}')) == 1
