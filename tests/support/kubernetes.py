"""Builds Kubernetes objects and kubeconfig files, and reads the resulting attributes."""

import json
import time

from support.frames import build_udp_frame
from support.paced_monitor import start_paced_host
from support.programs import get_start_ns


def build_pod(
    name, *addresses, namespace="shop", owner=None, labels=None, spec=None, phase="Running"
):
    """`owner` is the kind and the name of its controller."""
    metadata = {"name": name, "namespace": namespace, "labels": labels or {}}
    if owner:
        reference = {"apiVersion": "apps/v1", "kind": owner[0], "name": owner[1], "uid": "1"}
        metadata["ownerReferences"] = [reference | {"controller": True}]
    containers = [{"name": "main", "image": "image"}]
    status = {"phase": phase, "podIP": addresses[0], "podIPs": [{"ip": ip} for ip in addresses]}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata,
        "spec": {"nodeName": "node1", "containers": containers} | (spec or {}),
        "status": status,
    }


def build_service(name, address, selector=None, namespace="shop"):
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"clusterIP": address, "selector": selector, "ports": [{"port": 80}]},
    }


def write_kubeconfig(directory, cluster, user):
    path = directory / "kubeconfig"
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": user}],
    }
    path.write_text(json.dumps(config))
    path.chmod(0o600)
    return path


class AttributeProbe:
    """A monitor that receives packets for each of `addresses`, and reports their attributes."""

    def __init__(self, controller, *addresses):
        self.addresses = addresses
        frames = [
            build_udp_frame("fd00::ffff" if ":" in address else "192.0.2.1", address)
            for address in addresses
        ]
        start_paced_host(controller, local="none", frames=frames)
        self.subscriber = controller.start_subscriber()
        keys = "dstIP, dst.namespace, dst.pod, dst.workload, dst.service, dst.node"
        controller.add_events(f"event probe show count() per {keys} every 100ms")

    def wait_for_attributes(self, expected):
        """Waits until complete windows from now on give each address its `expected` attributes."""
        start_ns, latest = time.time_ns(), {}

        def has_expected_attributes():
            for firing in self.subscriber.read_firings("probe"):
                if get_start_ns(firing) >= start_ns and not firing.get("partial"):
                    group = dict(firing["group"])
                    address = group.pop("dstIP")
                    latest[address] = {key[4:]: value for key, value in group.items() if value}
            return all(latest.get(address) == values for address, values in expected.items())

        try:
            self.subscriber.wait_until(has_expected_attributes, expected)
        finally:
            print("latest attributes:", latest)
