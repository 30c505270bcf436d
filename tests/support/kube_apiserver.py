"""A real kube-apiserver and etcd on loopback, as `./dev integration` installs them."""

import base64
import http.client
import itertools
import json
import secrets
import socket
import ssl

from support.kubernetes import write_kubeconfig
from support.programs import ROOT, find_free_port, run_command, wait_until

PROGRAM_DIRECTORY = ROOT / "build/integration/conda/bin"
RESOURCE_PATHS = {
    "EndpointSlice": "/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices",
    "Namespace": "/api/v1/namespaces",
    "Node": "/api/v1/nodes",
    "Pod": "/api/v1/namespaces/{namespace}/pods",
    "Service": "/api/v1/namespaces/{namespace}/services",
}
ETCD_TRANSACTION_SIZE = 100


class ApiServer:
    """It has no controllers or kubelets, so the caller writes each object's status."""

    def __init__(self, processes):
        self.processes, self.directory = processes, processes.directory
        self.port, self.etcd_port, peer_port = (
            find_free_port(socket.SOCK_STREAM) for _ in range(3)
        )
        self.token = secrets.token_hex(16)
        self.authority_path = self.directory / "server.crt"
        (self.directory / "tokens.csv").write_text(f"{self.token},admin,1,system:masters\n")
        run_command(
            *["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes"],
            *["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"],
            *("-keyout", self.directory / "server.key", "-out", self.authority_path),
        )
        self.etcd = processes.start(
            PROGRAM_DIRECTORY / "etcd",
            f"--data-dir={self.directory}/etcd",
            f"--listen-client-urls=http://127.0.0.1:{self.etcd_port}",
            f"--advertise-client-urls=http://127.0.0.1:{self.etcd_port}",
            f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
            f"--initial-advertise-peer-urls=http://127.0.0.1:{peer_port}",
            f"--initial-cluster=default=http://127.0.0.1:{peer_port}",
            env={"no_proxy": "*"},
        )

    def start(self):
        key_path = self.directory / "server.key"
        self.process = self.processes.start(
            PROGRAM_DIRECTORY / "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{self.etcd_port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.port}",
            f"--tls-cert-file={self.authority_path}",
            f"--tls-private-key-file={key_path}",
            f"--token-auth-file={self.directory}/tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=trumpet-test",
            f"--service-account-key-file={key_path}",
            f"--service-account-signing-key-file={key_path}",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--disable-admission-plugins=ServiceAccount",
            env={"no_proxy": "*"},
        )

        def is_ready():
            assert self.process.popen.poll() is None, self.process.stderr
            try:
                return self.request("GET", "/readyz", status=None)[0] == 200
            except OSError:
                return False

        wait_until(is_ready, "the API server", timeout=300)

    def request(self, method, path, body=None, status=(200, 201), token=None):
        """Returns the response's JSON; or with `status` None, its status and its bytes."""
        context = ssl.create_default_context(cafile=self.authority_path)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        connection = http.client.HTTPSConnection("127.0.0.1", self.port, context=context)
        headers = {
            "Authorization": f"Bearer {token or self.token}",
            "Content-Type": f"application/{'merge-patch+' * (method == 'PATCH')}json",
        }
        try:
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            contents = response.read()
        finally:
            connection.close()
        if status is None:
            return response.status, contents
        assert response.status in status, contents
        return json.loads(contents)

    def create(self, resource):
        path = RESOURCE_PATHS[resource["kind"]].format_map(resource["metadata"])
        self.request("POST", path, resource)
        if resource["kind"] == "Pod":
            name = resource["metadata"]["name"]
            self.request("PATCH", f"{path}/{name}/status", {"status": resource["status"]})

    def store_pods(self, pods):
        """Writes into etcd in bulk, as JSON, which the API server reads beside its own encoding."""

        def encode(text):
            return base64.b64encode(text.encode()).decode()

        def is_etcd_up():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.etcd_port)) == 0

        self.etcd.wait_until(is_etcd_up)
        connection = http.client.HTTPConnection("127.0.0.1", self.etcd_port)
        for batch in itertools.batched(pods, ETCD_TRANSACTION_SIZE, strict=False):
            keys = (
                "/registry/pods/{namespace}/{name}".format_map(pod["metadata"]) for pod in batch
            )
            puts = [
                {"requestPut": {"key": encode(key), "value": encode(json.dumps(pod))}}
                for key, pod in zip(keys, batch, strict=True)
            ]
            connection.request("POST", "/v3/kv/txn", json.dumps({"success": puts}))
            response = connection.getresponse()
            contents = response.read()
            assert response.status == 200, contents
        connection.close()

    def write_kubeconfig(self, directory, **user):
        """Without arguments, the user is the administrator."""
        authority = base64.b64encode(self.authority_path.read_bytes()).decode()
        cluster = {
            "server": f"https://127.0.0.1:{self.port}",
            "certificate-authority-data": authority,
        }
        return write_kubeconfig(directory, cluster, user or {"token": self.token})
