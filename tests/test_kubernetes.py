"""`tem serve --kubernetes` against a scripted API server, for what a real one rarely sends."""

import json
import queue
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from support.kubernetes import AttributeProbe, build_pod, build_service, write_kubeconfig
from support.programs import TIMEOUT_SECONDS, Controller, run_tem
from support.web import fetch_http, find_free_address


class ScriptedHandler(BaseHTTPRequestHandler):
    """The test answers each request for pods. Other lists are fixed, and their watches silent."""

    def do_GET(self):
        url = urlsplit(self.path)
        self.query, self.is_answered = dict(parse_qsl(url.query)), threading.Event()
        if url.path == "/api/v1/pods":
            self.server.pod_requests.put(self)
        elif "watch" in self.query:
            self.send_documents(is_last=False)
        else:
            services = [build_service("checkout", "None", {"app": "web"})]
            self.send_documents(build_page(1, *(services if "services" in url.path else [])))
        while not self.is_answered.wait(0.1) and not self.server.is_closed:
            pass

    def send_documents(self, *documents, status=200, headers=(), is_last=True):
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write("".join(json.dumps(document) + "\n" for document in documents).encode())
        if is_last:
            self.is_answered.set()

    def log_message(self, *_):
        pass


@pytest.fixture
def api():
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.pod_requests, server.is_closed = queue.Queue(), False
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.is_closed = True
        server.shutdown()


def build_page(version, *items, continue_token=""):
    return {
        "metadata": {"resourceVersion": str(version), "continue": continue_token},
        "items": items,
    }


def build_event(event_type, version, resource=None):
    resource = resource or {"metadata": {}}
    resource["metadata"]["resourceVersion"] = str(version)
    return {"type": event_type, "object": resource}


def receive_request(api, **expected_query):
    request = api.pod_requests.get(timeout=TIMEOUT_SECONDS)
    names = ("watch", "continue", "resourceVersion")
    assert {name: request.query[name] for name in names if name in request.query} == expected_query
    return request


def start_controller(api, processes, *options):
    (processes.directory / "token").write_text("first\n")
    cluster = {"server": f"http://127.0.0.1:{api.server_port}/"}
    kubeconfig = write_kubeconfig(processes.directory, cluster, {"tokenFile": "token"})
    return Controller(processes, "--kubernetes", "--kubeconfig", kubeconfig, *options)


def test_list_and_watch_follow_the_protocol(api, processes, scratch):
    start_controller(api, processes)
    gone = {"kind": "Status", "code": 410, "message": "too old"}
    receive_request(api).send_documents(build_page(5, continue_token="a+/="))
    receive_request(api, **{"continue": "a+/="}).send_documents(gone, status=410)
    receive_request(api).send_documents(build_page(7, continue_token="b"))
    receive_request(api, **{"continue": "b"}).send_documents(build_page(7))

    request = receive_request(api, watch="true", resourceVersion="7")
    assert request.query["allowWatchBookmarks"] == "true"
    assert request.headers["Authorization"] == "Bearer first"
    (scratch / "token").write_text("second")
    request.send_documents(
        build_event("ADDED", 8, build_pod("a", "10.0.0.1")), build_event("BOOKMARK", 20)
    )

    request = receive_request(api, watch="true", resourceVersion="20")
    assert request.headers["Authorization"] == "Bearer second"
    throttle_time = time.monotonic()
    request.send_documents(status=429, headers=[("Retry-After", "1")])
    request = receive_request(api, watch="true", resourceVersion="20")
    assert time.monotonic() - throttle_time >= 1
    request.send_documents({"type": "ERROR", "object": gone})
    receive_request(api).send_documents(build_page(30))
    receive_request(api, watch="true", resourceVersion="30").send_documents(["not an event"])
    receive_request(api)


def test_file_overrides_the_cluster_and_windows_wait_for_it(api, processes, scratch):
    (scratch / "inventory.csv").write_text(
        "prefix,workload,node\n10.0.0.1,custom,\n10.0.0.0/8,,any\n"
    )
    address = find_free_address()
    controller = start_controller(
        api, processes, "--inventory", scratch / "inventory.csv", "--http", address
    )
    probe = AttributeProbe(controller, "10.0.0.1", "10.0.0.2")
    probe.subscriber.wait_until(lambda: len(probe.subscriber.read_firings("probe")) > 10)
    assert all(firing["partial"] for firing in probe.subscriber.read_firings("probe"))
    assert "\ntrumpet_kubernetes_up 0\n" in fetch_http(address, "/metrics")[1]

    pods = build_pod("a", "10.0.0.1", labels={"app": "web"}), build_pod("b", "10.0.0.2")
    receive_request(api).send_documents(build_page(5, *pods))
    named = {"namespace": "shop", "node": "node1"}
    probe.wait_for_attributes(
        {
            "10.0.0.1": named | {"pod": "a", "workload": "custom", "service": "checkout"},
            "10.0.0.2": named | {"pod": "b", "workload": "b"},
        }
    )
    request = receive_request(api, watch="true", resourceVersion="5")
    request.send_documents(build_event("DELETED", 6, pods[1]), is_last=False)
    probe.wait_for_attributes({"10.0.0.2": {"node": "any"}})
    metrics = fetch_http(address, "/metrics")[1]
    assert (
        "\ntrumpet_kubernetes_up 1\n" in metrics and "\ntrumpet_inventory_prefixes 2\n" in metrics
    )
    controller.process.stop()


KUBECONFIG = """current-context: a
contexts: [{name: a, context: {cluster: c, user: u}}]
clusters: [{name: c, cluster: {server: "https://127.0.0.1:PORT"}}]
"""


@pytest.mark.parametrize(
    ("kubeconfig", "expected_message"),
    [
        (None, "--kubernetes needs --kubeconfig FILE outside a pod"),
        ("", "it has no current-context"),
        ("a: b\n c: [", "kubeconfig:2: "),
        (KUBECONFIG, "no user is named `u`"),
        (KUBECONFIG + "users: [{name: u, user: {exec: {command: x}}}]", "has `exec`, which is not"),
        (KUBECONFIG + "users: [{name: u, user: {client-key-data: '*'}}]", "is not Base64"),
    ],
    ids=["no_environment", "empty", "syntax", "no_user", "exec", "base64"],
)
def test_unusable_configuration_is_refused(api, scratch, kubeconfig, expected_message):
    options = ["--state", scratch / "state", "--listen", "127.0.0.1:0", "--kubernetes"]
    if kubeconfig is not None:
        (scratch / "kubeconfig").write_text(kubeconfig.replace("PORT", str(api.server_port)))
        options += ["--kubeconfig", scratch / "kubeconfig"]
    environment = {"KUBERNETES_SERVICE_HOST": "", "KUBERNETES_SERVICE_PORT": ""}
    assert expected_message in run_tem("serve", *options, env=environment, status=2).stderr
