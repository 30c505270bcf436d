"""`tem serve --kubernetes` and the Helm chart, against a real kube-apiserver and etcd."""

import base64
import os
import signal
import tempfile
from ipaddress import ip_address

import pytest

from support.kube_apiserver import PROGRAM_DIRECTORY, ApiServer
from support.kubernetes import AttributeProbe, build_pod, build_service
from support.programs import ROOT, TPM, Controller, ProcessManager, run_command
from support.web import find_free_address

FILLER_POD_COUNT = 2500  # three pages
CONTROLLER = "/apis/apps/v1/namespaces/trumpet/statefulsets/trumpet-controller"
MONITOR = "/apis/apps/v1/namespaces/trumpet/daemonsets/trumpet-monitor"
SERVICE_ACCOUNT = "/api/v1/namespaces/trumpet/serviceaccounts/trumpet-controller"


def create_namespace(api, name, security_level):
    labels = {"pod-security.kubernetes.io/enforce": security_level}
    api.create({"kind": "Namespace", "metadata": {"name": name, "labels": labels}})


def run_helm(api, *arguments):
    kubeconfig = api.write_kubeconfig(api.directory)
    options = ["--kubeconfig", kubeconfig, "--namespace=trumpet", "--set=image.repository=trumpet"]
    environment = {"HOME": str(api.directory), "no_proxy": "*"}
    run_command(PROGRAM_DIRECTORY / "helm", *arguments, *options, env=environment, timeout=300)


@pytest.fixture(scope="module")
def api():
    """An API server that has the chart, and more pods than fit in a page."""
    if not (PROGRAM_DIRECTORY / "kube-apiserver").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs micromamba")
    with (
        tempfile.TemporaryDirectory(prefix="trumpet-") as directory,
        ProcessManager(directory, show_logs=False) as processes,
    ):
        server = ApiServer(processes)
        server.store_pods(
            build_pod(f"p{index:04}", str(ip_address("10.9.0.0") + index), namespace="filler")
            for index in range(FILLER_POD_COUNT)
        )
        server.start()
        for name in ("trumpet", "shop"):
            create_namespace(server, name, "privileged")
        run_helm(server, "install", "trumpet", ROOT / "packaging/helm")
        yield server


def request_token(api, **spec):
    return api.request("POST", f"{SERVICE_ACCOUNT}/token", {"spec": spec})["status"]["token"]


def start_controller(api, processes):
    """It has only the rights that the chart gives, and its token is in the file `token`."""
    (processes.directory / "token").write_text(request_token(api))
    kubeconfig = api.write_kubeconfig(processes.directory, tokenFile="token")
    controller = Controller(processes, "--kubernetes", "--kubeconfig", kubeconfig)
    controller.process.wait_for_text("Kubernetes: loaded")
    return controller


def describe_pod(name, **attributes):
    return {"namespace": "shop", "pod": name, "workload": name, "node": "node1"} | attributes


def test_objects_name_their_addresses(api, processes):
    labels = {"app": "web", "pod-template-hash": "5d8f"}
    owner = ("ReplicaSet", "web-5d8f")
    api.create(build_pod("web-5d8f-a", "10.1.0.1", "fd00::1", owner=owner, labels=labels))
    api.create(build_pod("report-x", "10.1.0.2", owner=("Job", "report-29991234")))
    api.create(build_pod("agent", "192.168.0.1", spec={"hostNetwork": True}))
    api.create(build_service("checkout", "10.96.0.10", {"app": "web"}))
    status = {"addresses": [{"type": "InternalIP", "address": "192.168.0.1"}]}
    api.create({"kind": "Node", "metadata": {"name": "node1"}, "status": status})
    web = describe_pod("web-5d8f-a", workload="web", service="checkout")
    expected = {
        "10.1.0.1": web,
        "fd00::1": web,
        "10.1.0.2": describe_pod("report-x", workload="report"),
        "10.96.0.10": {"namespace": "shop", "service": "checkout"},
        "192.168.0.1": {"node": "node1"},
        "10.9.0.0": describe_pod("p0000", namespace="filler"),
        "10.9.9.195": describe_pod("p2499", namespace="filler"),
        "198.51.100.1": {},
    }
    controller = start_controller(api, processes)
    probe = AttributeProbe(controller, *expected)
    probe.wait_for_attributes(expected)

    api.request("DELETE", "/api/v1/namespaces/shop/services/checkout")
    completion = {"status": {"phase": "Succeeded"}}
    api.request("PATCH", "/api/v1/namespaces/shop/pods/report-x/status", completion)
    labels = {"kubernetes.io/service-name": "database"}
    api.create(
        {
            "kind": "EndpointSlice",
            "metadata": {"name": "database-1", "namespace": "shop", "labels": labels},
            "addressType": "IPv4",
            "endpoints": [{"addresses": ["198.51.100.1"]}],
        }
    )
    probe.wait_for_attributes(
        {
            "10.1.0.1": describe_pod("web-5d8f-a", workload="web"),
            "10.1.0.2": {},
            "10.96.0.10": {},
            "198.51.100.1": {"namespace": "shop", "service": "database"},
        }
    )
    assert "cannot" not in controller.process.stop().stderr


def test_reused_address_changes_its_name_at_a_window_boundary(api, processes):
    api.create(build_pod("first", "10.2.0.1"))
    probe = AttributeProbe(start_controller(api, processes), "10.2.0.1")
    probe.wait_for_attributes({"10.2.0.1": describe_pod("first")})
    # Without a kubelet, the first pod remains as terminating, with its address.
    api.request("DELETE", "/api/v1/namespaces/shop/pods/first")
    api.create(build_pod("second", "10.2.0.1"))
    probe.wait_for_attributes({"10.2.0.1": describe_pod("second")})
    api.request("DELETE", "/api/v1/namespaces/shop/pods/first?gracePeriodSeconds=0")
    api.create(build_pod("marker", "10.2.0.2"))
    probe.wait_for_attributes({"10.2.0.1": describe_pod("second")})

    firings = [row for row in probe.subscriber.read_firings("probe") if not row.get("partial")]
    names = [firing["group"]["dst.pod"] for firing in firings]
    assert names == sorted(names)
    assert len({firing["time"] for firing in firings}) == len(firings)


def test_expired_version_and_revoked_token_are_replaced(api, processes):
    api.create(build_pod("deleted", "10.3.0.1"))
    secrets_path = "/api/v1/namespaces/trumpet/secrets"
    api.request("POST", secrets_path, {"metadata": {"name": "lease"}})
    token_path = processes.directory / "token"
    token_path.write_text(request_token(api, boundObjectRef={"kind": "Secret", "name": "lease"}))
    kubeconfig = api.write_kubeconfig(processes.directory, tokenFile="token")
    controller = Controller(processes, "--kubernetes", "--kubeconfig", kubeconfig)
    probe = AttributeProbe(controller, "10.3.0.1", "10.3.0.2")
    probe.wait_for_attributes({"10.3.0.1": describe_pod("deleted")})

    # A restarted server has no events from before its start, so the old version gets 410 Gone.
    controller.process.popen.send_signal(signal.SIGSTOP)
    api.request("DELETE", f"{secrets_path}/lease")
    api.process.kill()
    api.start()
    api.request("DELETE", "/api/v1/namespaces/shop/pods/deleted?gracePeriodSeconds=0")
    api.create(build_pod("created", "10.3.0.2"))
    controller.process.popen.send_signal(signal.SIGCONT)
    controller.process.wait_for_text("status 401")
    token_path.write_text(request_token(api) + "\n")
    probe.wait_for_attributes({"10.3.0.1": {}, "10.3.0.2": describe_pod("created")})
    assert "the resource version of pods has expired" in controller.process.stderr


def test_chart_has_least_privilege(api):
    token = request_token(api)
    for method, path in [
        ("GET", "/api/v1/secrets"),
        ("GET", "/api/v1/namespaces/trumpet/configmaps"),
        ("GET", "/api/v1/namespaces/filler/pods/p0000/log"),
        ("DELETE", "/api/v1/namespaces/filler/pods/p0000"),
    ]:
        assert api.request(method, path, status=None, token=token)[0] == 403

    create_namespace(api, "restricted", "restricted")
    controller_pod = {
        "metadata": {"name": "tem"},
        "spec": api.request("GET", CONTROLLER)["spec"]["template"]["spec"],
    }
    controller_pod["spec"]["volumes"].append({"name": "state", "emptyDir": {}})
    api.request("POST", "/api/v1/namespaces/restricted/pods?dryRun=All", controller_pod)

    monitor = api.request("GET", MONITOR)["spec"]["template"]["spec"]
    assert not monitor["automountServiceAccountToken"] and "hostPID" not in monitor
    assert [set(volume) for volume in monitor["volumes"]] == [{"name", "secret"}]
    assert monitor["containers"][0]["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"], "add": ["NET_RAW", "BPF", "NET_BROADCAST"]},
    }


def read_secret(api, name):
    entries = api.request("GET", f"/api/v1/namespaces/trumpet/secrets/trumpet-{name}")["data"]
    return {key: base64.b64decode(value) for key, value in entries.items()}


def test_chart_upgrade_keeps_the_key(api):
    keys = read_secret(api, "keys")
    hook = "--set=hooks.pager=/bin/true"
    run_helm(api, "upgrade", "trumpet", ROOT / "packaging/helm", hook)
    assert read_secret(api, "keys") == keys
    assert read_secret(api, "hooks") == {"hooks": b"pager=/bin/true\n"}


@pytest.mark.root
def test_chart_commands_run_with_a_service_account(api, processes, scratch, network):
    """Runs the containers' commands, with their files mounted where the pods have them."""
    files = read_secret(api, "keys") | read_secret(api, "hooks")
    for name, contents in files.items():
        (scratch / name).write_bytes(contents)
    account = scratch / "run/secrets/kubernetes.io/serviceaccount"
    account.mkdir(parents=True)
    (account / "token").write_text(request_token(api))
    (account / "ca.crt").write_bytes(api.authority_path.read_bytes())

    def get_command(container):
        return [text.replace("/etc/trumpet", str(scratch)) for text in container["command"]]

    pod = api.request("GET", CONTROLLER)["spec"]["template"]["spec"]
    state_directory = scratch / "state"
    run_command(*get_command(pod["initContainers"][0]), env={"TEM_STATE": str(state_directory)})
    assert (state_directory / "key").read_bytes() == files["key"]
    prefix = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount --bind {scratch}/run /run && exec "$@"',
        "sh",
    ]
    prefix += ["env", "KUBERNETES_SERVICE_HOST=127.0.0.1", f"KUBERNETES_SERVICE_PORT={api.port}"]
    options = [*get_command(pod["containers"][0])[2:], f"--http={find_free_address()}"]
    controller = Controller(processes, *options, prefix=prefix, state_directory=state_directory)
    controller.process.wait_for_text("Kubernetes: loaded")
    controller.process.stop()

    # The monitor watches every interface, so it runs in a namespace, with a controller of its own.
    node = network.add_namespace()
    controller = Controller(processes, prefix=node.prefix, state_directory=state_directory)
    [container] = api.request("GET", MONITOR)["spec"]["template"]["spec"]["containers"]
    capabilities = "".join(
        f",+{name.lower()}" for name in container["securityContext"]["capabilities"]["add"]
    )
    options = [
        f"--controller={controller.address}"
        if text.startswith("--controller")
        else text.replace("$(NODE_NAME)", "node1")
        for text in get_command(container)[1:]
    ]
    processes.start(*node.prefix, "setpriv", f"--bounding-set=-all{capabilities}", TPM, *options)
    controller.wait_for_hosts("node1")
