"""`label` and `summary` in hooks, the history and the page; Slack hooks; links to incidents."""

import json
import socket

import pytest

from support.hooks import Alertmanager, define_webhooks, wait_for_log
from support.paced_monitor import start_paced_host, start_paced_monitor
from support.programs import TPM, Controller, find_free_port, run_tem, wait_until
from support.web import fetch_http, find_free_address

MARKUP = '<!channel> <img src=x> *a* & "b" \\ \' \u00e9'
QUOTED_MARKUP = json.dumps(MARKUP, ensure_ascii=False)[1:-1]
EVENT = f"""event busy when max(volume) > 0 show avg(ttl) as hops
    per srcIP, dstPort every 50ms hold 1h
    label severity = "page", note = "{QUOTED_MARKUP}"
    summary "$srcIP:$dstport sent ${{max(volume)}} ($hops, $src.team) for $$5, $5. {QUOTED_MARKUP}"
    """
LABELS = {"severity": "page", "note": MARKUP}
SUMMARY = f"10.0.0.1:2000 sent 100B (64, null) for $5, $5. {MARKUP}"


def wait_for_bodies(webhook, path, count=1):
    wait_until(lambda: len(webhook.get_bodies(path)) >= count, f"{count} requests to {path}")
    return webhook.get_bodies(path)


def test_labels_reach_hooks_the_history_and_the_page(processes, webhook, database):
    address, alertmanager = find_free_address(), Alertmanager(processes)
    hooks = [*define_webhooks(webhook, "web"), f"--hook=alerts={alertmanager.target}"]
    controller = Controller(processes, "--http", address, *hooks, *database)
    controller.add_events(f"{EVENT} then notify web, notify alerts on close notify web")
    start_paced_host(controller)

    [opening] = wait_for_bodies(webhook, "/web")
    number = opening["incident"]
    assert opening["url"] == f"http://{address}/#{number}"
    assert opening["description"].startswith(
        "srcIP=10.0.0.1 dstPort=2000  max(volume)=100B  hops=64"
    )
    [stored] = wait_until(lambda: controller.query("history", "--event", "busy"))
    page_rows = [
        json.loads(fetch_http(address, path)[1].splitlines()[0])
        for path in ("/api/open", f"/api/show?incident={number}")
    ]
    for incident in (opening, stored, *page_rows):
        assert (incident["labels"], incident["summary"]) == (LABELS, SUMMARY)
    assert f"summary {SUMMARY}\n" in controller.run_tem("show", number).stdout

    wait_until(alertmanager.get_firing_labels)
    alerts = json.loads(fetch_http(alertmanager.address, "/api/v2/alerts")[1])
    [alert] = [alert for alert in alerts if alert["labels"]["kind"] == "firing"]
    assert alert["labels"].items() >= (LABELS | {"alertname": "busy"}).items()
    assert (alert["annotations"]["summary"], alert["generatorURL"]) == (SUMMARY, opening["url"])

    controller.run_tem("remove", "busy")
    closing = wait_for_bodies(webhook, "/web", 2)[1]
    assert [closing[name] for name in ("state", "labels", "summary", "url")] == [
        *("closed", LABELS, SUMMARY, opening["url"])
    ]


def test_slack_gets_text_that_mentions_nobody(processes, webhook):
    options = [f"--hook=chat=slack:{webhook.url}/chat", "--page-url", "https://noc.test/t/?a=1&b"]
    controller = Controller(processes, *options)
    controller.add_events(f"{EVENT} then notify chat on close notify chat")
    start_paced_host(controller)
    wait_for_bodies(webhook, "/chat")
    controller.run_tem("remove", "busy")
    for state, message in zip(
        ("open", "closed"), wait_for_bodies(webhook, "/chat", 2), strict=True
    ):
        title, details, link = (block["text"] for block in message["blocks"])
        number = title["text"].split()[0]
        assert title == {
            "type": "plain_text",
            "text": f"{number} {state}: busy: {SUMMARY}",
            "emoji": False,
        }
        assert details["type"] == "plain_text" and f"note={MARKUP}" in details["text"]
        assert link["text"] == f"<https://noc.test/t/?a=1&amp;b{number}|Open the incident>"
        assert "&lt;!channel&gt;" in message["text"] and message["mrkdwn"] is False


def test_slack_text_is_cut_to_the_limit(processes, webhook):
    labels = ", ".join(f'l{index} = "{"\u20ac" * 85}"' for index in range(32))
    event = f"event busy when count() > 0 label {labels} then notify chat"
    start_paced_monitor(processes, f"--hook=chat=slack:{webhook.url}/chat", "-E", event)
    [message] = wait_for_bodies(webhook, "/chat")
    _, details = (block["text"]["text"] for block in message["blocks"])  # tpm has no page to link
    assert details.endswith("\u2026") and len(details.encode()) <= 3000


@pytest.mark.parametrize("name", [None, "noc.test"])
def test_link_names_the_machine_of_a_wildcard_address(name, network, processes, scratch):
    """The wildcard address is in a namespace, so that no other machine can reach it."""
    (scratch / "token").write_text("t" * 32)
    options = ["--http", "0.0.0.0:8080", "--http-token", scratch / "token"]
    options += ["--hook", f"log=/usr/bin/tee {scratch}/log", *["--http-name", name] * bool(name)]
    prefix = network.add_namespace().prefix
    controller = Controller(processes, *options, prefix=prefix)
    controller.add_events("event idle where port = 1 when count() = 0 every 50ms then notify log")
    processes.start(*prefix, TPM, "run", "-i", "lo", *controller.get_host_options("web"))
    assert wait_for_log(scratch / "log")[0]["url"].startswith(
        f"http://{name or socket.gethostname()}:8080/#"
    )


def test_new_labels_open_a_new_incident(processes, webhook):
    controller = Controller(processes, *define_webhooks(webhook, "web"))
    event = """event busy when count() > 0 every 50ms hold 1h label severity = "{}" summary "{}"
        then notify web on close notify web"""
    controller.add_events(event.format("ticket", "first"))
    start_paced_host(controller)
    wait_for_bodies(webhook, "/web")
    controller.add_events(event.format("ticket", "second"))
    controller.add_events(event.format("page", "second"))
    assert [
        (body["state"], body["labels"]["severity"], body["summary"], "url" in body)
        for body in wait_for_bodies(webhook, "/web", 3)
    ] == [
        ("open", "ticket", "first", False),
        ("closed", "ticket", "second", False),
        ("open", "page", "second", False),
    ]


def test_summary_of_a_template_and_of_extended_keys(processes, webhook, scratch):
    (scratch / "inventory.csv").write_text("prefix,service\n10.0.0.2,checkout\n")
    events = """event parent when count() > 0 per dstIP every 50ms then install child lasting 1h
        template child where dstIP = $dstIP when count() > 0 per dstIP, serverPort every 50ms
          summary "$dst.service at $dstIP, port $serverPort" then notify web"""
    options = ["--inventory", scratch / "inventory.csv", *define_webhooks(webhook, "web")]
    start_paced_monitor(processes, *options, "-E", events)
    assert wait_for_bodies(webhook, "/web")[0]["summary"] == "checkout at 10.0.0.2, port 1000"


@pytest.mark.parametrize(
    "clause, message",
    [
        ("label team = payments", "expected text in double quotes"),
        ('label team-name = "a"', "only letters, digits and `_`"),
        ('label alertname = "a"', "alerts have a label `alertname` already"),
        ('label a = "1", a = "2"', "two labels are named `a`"),
        ('label srcIP = "a" per srcIP', "`srcIP` is a key in `per`"),
        ('label a = ""', "from 1 to 256 bytes"),
        ('summary "to $dstIP" per srcIP', "uses `$dstIP`, which is no key in `per`"),
        ('summary "${sum(volume)}"', "uses `$sum(volume)`"),
        (f'summary "{"x" * 1001}"', "from 1 to 1000 bytes"),
        ('summary "a\\nb"', "the only escapes"),
        ('summary "a\x1bb"', "control character 0x1b"),
        ("summary \u201ca\u201d", "curly quote"),
    ],
    ids=lambda text: text[:24],
)
def test_error_names_the_cause(clause, message):
    assert message in run_tem("check", "-E", f"event e when count() > 0 {clause}", status=2).stderr


@pytest.mark.parametrize(
    "option, message",
    [
        ("--page-url=noc.test", "--page-url must be an http(s) URL"),
        ("--page-url=https://noc.test/#a", "without spaces or a fragment"),
        ("--hook=chat=slack:#noc", "an http(s) URL must follow 'slack:'"),
    ],
)
def test_invalid_option_is_refused(option, message, scratch):
    listen = f"127.0.0.1:{find_free_port()}"
    result = run_tem("serve", "--state", scratch / "state", "--listen", listen, option, status=2)
    assert message in result.stderr
