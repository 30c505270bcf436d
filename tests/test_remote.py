"""`tem --server`, the HTTP API behind it, its tokens and limits, and the audit log."""

import json
import signal

import pytest

from support.burst_monitor import start_burst_monitor
from support.frames import build_udp_frame
from support.paced_monitor import start_paced_host
from support.programs import Controller, run_tem, wait_until
from support.remote import TOKENS, RemoteController, write_certificate
from support.web import find_free_address

HEAVY = "event heavy when sum(volume) > 1MB per srcIP"
ENDLESS_SQLITE = "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n FROM c) SELECT max(n) FROM c"


@pytest.fixture
def remote(processes):
    return RemoteController(processes)


def test_remote_commands_print_what_local_ones_do(remote, processes, scratch):
    events = "event big when max(volume) > 1000 per dstIP for 1s hold 1h then record"
    assert "1 event added" in remote.run_remotely("add", "-", input=events).stderr
    frames = [build_udp_frame(volume=1200)]
    monitor = start_burst_monitor(processes, frames, *remote.get_host_options("wéb", "none"))
    remote.run_remotely("add", "-E", events.replace("for 1s", ""))
    (row,) = wait_until(lambda: remote.query("sql", "SELECT incident FROM vectors LIMIT 1"))
    monitor.stop()
    assert "forgotten" in remote.run_remotely("forget", "wéb").stderr
    remote.run_remotely("remove", "big")
    wait_until(lambda: remote.query("history", "--event=big")[0]["state"] == "closed")
    remote.run_remotely("add", "-E", HEAVY)
    remote.run_remotely("shed", "1500")

    number = row["incident"]
    for command in (
        ["list"],
        ["list", "--json"],
        ["hosts"],
        ["shed"],
        ["audit", "--json", "-n", "3"],
        ["history", "--event", "big", "--since=1h"],
        ["history", "--firings", "--json", "-n", "2"],
        ["history", "--event", "absent"],
        ["history", "--since", "yesterday"],
        ["show", number, "--top", "1"],
        ["show", "--json", number],
        ["show", "999"],
        ["sql", "--csv", "SELECT event, firings FROM incidents"],
        ["sql", "--json", "SELECT 9007199254740993 AS n, '\"\n' AS s"],
        ["sql", "DELETE FROM firings"],
        ["explain", "-E", HEAVY],
        ["add", "-E", "event broken when"],
        ["remove", "absent"],
    ):
        expected = remote.run_tem(*command, status=None)
        actual = remote.run_remotely(*command, status=expected.returncode)
        assert (actual.stdout, actual.stderr) == (expected.stdout, expected.stderr), command
    remote.run_tem("packets", number, "-w", scratch / "local.pcapng")
    remote.run_remotely("packets", number, "-w", scratch / "remote.pcapng")
    assert (scratch / "remote.pcapng").read_bytes() == (scratch / "local.pcapng").read_bytes()
    assert "open incidents: 0" in remote.run_remotely("top").stdout


def test_environment_selects_the_server(remote, scratch):
    remote.add_events(HEAVY)
    (scratch / "token").write_text(f"\ufeff{TOKENS['viewer']}\r\n")
    environment = {
        "TEM_SERVER": remote.url + "/",
        "TEM_TOKEN_FILE": str(scratch / "token"),
        "TEM_CA_FILE": str(remote.certificate_path),
    }
    assert "heavy" in run_tem("list", env=environment).stdout
    remote.run_tem("remove", "heavy", env=environment)  # --state overrides the variables

    def get_error(*options, status=1, **variables):
        return run_tem("list", *options, env=environment | variables, status=status).stderr

    assert "see --ca-file" in get_error(TEM_CA_FILE="")
    assert "needs a token" in get_error(TEM_TOKEN_FILE="")
    assert "cannot reach" in get_error(TEM_SERVER=f"https://{find_free_address()}")
    assert "must be a URL" in get_error(TEM_SERVER=remote.http, status=2)
    assert "either" in get_error("--server", remote.url, "--state", scratch, status=2)
    (scratch / "token").write_text("a-token-that-the-server-lacks")
    assert "refuses the token" in get_error()


def test_read_only_tokens_change_nothing(processes, scratch):
    (scratch / "existing.token").write_text("a-token-from-before-roles")
    remote = RemoteController(processes, "--http-token", scratch / "existing.token")
    remote.add_events(HEAVY)
    changes = (
        ["add", "-E", "event other show count()"],
        ["remove", "heavy"],
        ["forget", "web"],
        ["shed", "100"],
        ["sql", "SELECT 1"],
        ["audit"],
    )
    for user in ("viewer", "existing"):
        for command in changes:
            assert (
                "needs an admin token" in remote.run_remotely(*command, user=user, status=1).stderr
            )
        for command in ("list", "hosts", "shed", "top", "history"):
            remote.run_remotely(command, user=user)
    assert [event["name"] for event in remote.query("list")] == ["heavy"]
    assert len(remote.query("audit")) == 1


def test_a_server_without_tokens_is_read_only(processes):
    address = find_free_address()
    Controller(processes, "--http", address)
    run_tem("--server", f"http://{address}", "list")
    result = run_tem(f"--server=http://{address}", "add", "-E", HEAVY, status=1)
    assert "has no --http-tokens" in result.stderr


def test_audit_log_names_each_change_and_its_author(processes):
    remote = RemoteController(processes)
    remote.run_remotely("add", "-E", f"{HEAVY}\nevent other show count()")
    remote.run_tem("add", "--prune", "-E", HEAVY.replace("1MB", "2MB"))
    remote.run_remotely("forget", "absent\n\x1b[2J", status=1)
    remote.run_remotely("shed")
    remote.process.kill()
    remote.start()
    added, pruned, failed = remote.query("audit")
    assert (added["actor"], added["detail"], added["error"]) == (
        "deploy",
        "added heavy other",
        None,
    )
    assert added["origin"].startswith("127.0.0.1:")
    assert (pruned["origin"], pruned["detail"]) == ("local", "replaced heavy; removed other")
    assert failed["command"] == "forget" and "absent" in failed["error"]
    assert remote.query("audit", "--actor", "deploy", "--since", "1h") == [added, failed]
    table = remote.run_tem("audit").stdout
    assert table.count("\n") == 4 and "\x1b" not in table


def test_api_statuses_and_messages(remote):
    status, messages = remote.post_command("add", {"arguments": ["a.events", HEAVY]})
    assert (status, messages[-2:]) == (
        200,
        [{"result": {"name": "heavy", "change": "added"}}, {"done": True}],
    )
    assert remote.post_command("list", "")[1][0]["result"]["name"] == "heavy"
    assert remote.post_command("shed", {"format": "text"})[1][0] == {"text": "auto\n"}
    options = {"limit": 1, "firings": True, "event": None, "since": ["1h"]}
    assert remote.post_command("history", {"options": options}) == (200, [{"done": True}])
    for command, body, expected_status, expected_text in (
        ("absent", {}, 404, "no command"),
        ("remove", {"arguments": ["absent"]}, 422, "no event"),
        ("remove", {"arguments": ["heavy"], "options": {"dry-run": True}}, 400, "no options"),
        ("add", {"arguments": [HEAVY]}, 400, "pairs"),
        ("add", {"arguments": ["a", HEAVY], "options": {"prune": "no"}}, 400, "no value"),
        ("packets", {"arguments": ["1"], "options": {"write": "file"}}, 400, "unknown option"),
        ("show", {}, 400, "needs 1 argument"),
        ("list", {"argument": []}, 400, "argument"),
        ("list", {"arguments": [1]}, 400, "must be a string"),
        ("list", "[" * 100_000, 400, "JSON object"),
    ):
        status, (message,) = remote.post_command(command, body)
        assert status == expected_status and expected_text in message["error"], message
    assert remote.post_command("remove", {"arguments": ["heavy"]}, user="viewer")[0] == 403

    def get_status(method="POST", **options):
        with remote.open_request(method, "/api/commands/list", **options) as response:
            return response.status

    assert get_status(user=None) == 401
    assert get_status("GET") == 405
    assert get_status(**{"Content-Type": "text/plain"}) == 415
    assert get_status(user="viewer", **{"Content-Length": str(5 << 20)}) == 413
    assert get_status(**{"Content-Length": str(129 << 20)}) == 413
    assert remote.post_command("list", " " * (5 << 20) + "{}")[0] == 200


def test_rate_limit_is_per_client_and_spares_metrics(processes):
    remote = RemoteController(processes, "--http-rate", "1")

    def get_status(path, user="viewer"):
        with remote.open_request("GET", path, user=user) as response:
            return response.status

    wait_until(lambda: get_status("/api/status") == 429)
    assert get_status("/metrics") == get_status("/api/status", user="deploy") == 200
    remote.run_remotely("list", user="viewer")  # tem waits and tries again


def test_slow_queries_delay_neither_metrics_nor_detection(processes, database):
    remote = RemoteController(processes, *database)
    start_paced_host(remote)
    remote.add_events("event beat show count() every 50ms")
    subscriber = remote.start_subscriber()
    sql = "SELECT pg_sleep(600)" if database else ENDLESS_SQLITE
    clients = [remote.start_remotely("sql", sql) for _ in range(5)]
    wait_until(lambda: any("4 queries of the history" in client.stderr for client in clients))

    firing_count = len(subscriber.read_firings())
    subscriber.wait_until(lambda: len(subscriber.read_firings()) > firing_count + 2)
    with remote.open_request("GET", "/metrics") as response:
        assert b'trumpet_host_up{host="web"} 1' in response.read()
    running = [client for client in clients if not client.stderr]
    assert len(running) == 4
    running[0].kill()  # which cancels its query, and frees its slot
    remote.run_remotely("sql", "SELECT 1")
    remote.process.stop()


def test_sighup_reloads_tokens_and_certificate(remote, scratch):
    stream = remote.start_remotely("watch", user="viewer")
    stream.wait_for_text("watching")
    remote.tokens_path.write_text("deploy admin short\n")
    remote.process.popen.send_signal(signal.SIGHUP)
    remote.process.wait_for_text("tokens:1: the token must have")
    remote.run_remotely("list", user="viewer")

    remote.tokens_path.write_text(
        f"\ufeff# staff\r\n\r\ndeploy\tadmin  {TOKENS['deploy']} # new\r\n"
    )
    write_certificate(scratch)
    remote.process.popen.send_signal(signal.SIGHUP)
    assert "refuses the token" in stream.wait(status=1).stderr
    remote.run_remotely("shed", "auto")  # it trusts only the new certificate


def test_invalid_http_settings_are_refused(scratch):
    (scratch / "other").mkdir()
    certificate_path, key_path = write_certificate(scratch)
    other_key_path = write_certificate(scratch / "other")[1]
    tokens_path = scratch / "tokens"

    def get_error(*options, tokens=f"deploy admin {TOKENS['deploy']}", address="127.0.0.1:0"):
        tokens_path.write_text(tokens)
        state = ["--state", scratch / "state", "--listen", find_free_address()]
        http = ["--http", address, "--http-tokens", tokens_path]
        return run_tem("serve", *state, *http, *options, status=2).stderr

    assert "needs --tls-cert" in get_error(address="0.0.0.0:0")
    assert "go together" in get_error("--tls-cert", certificate_path)
    assert "not the key of" in get_error(
        "--tls-cert", certificate_path, "--tls-key", other_key_path
    )
    assert "not a PEM certificate" in get_error("--tls-cert", key_path, "--tls-key", key_path)
    assert "has no token" in get_error(tokens="# empty\n")
    assert "same token" in get_error(tokens=f"a admin {'x' * 16}\nb read-only {'x' * 16}")
    error = get_error(tokens=f"deploy {TOKENS['deploy']} admin")
    assert "tokens:1: the role must be" in error and TOKENS["deploy"] not in error


def test_live_queries_stream_remotely(remote, scratch):
    start_paced_host(remote)
    remote.add_events("event busy when count() > 1000 every 100ms")
    query = remote.start_remotely("query", "--json", "show count() per srcIP every 100ms")
    tune = remote.start_remotely("tune", "--json", "busy", "--for", "1h")
    query.wait_until(lambda: len(query.read_firings()) > 10 and tune.stderr)
    assert query.stop(signal.SIGINT).read_firings()[0]["group"] == {"srcIP": "10.0.0.1"}
    assert json.loads(tune.stop(signal.SIGINT).stdout)["event"] == "busy"
    result = remote.run_remotely("capture", "--for", "300ms", "-w", scratch / "capture.pcapng")
    assert "captured" in result.stderr and "captured 0" not in result.stderr
