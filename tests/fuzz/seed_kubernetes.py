"""Writes a list and a watch of each resource into the given corpus directory."""

import json
import sys
from pathlib import Path

from support.kubernetes import build_pod, build_service

labels = {"app": "web", "pod-template-hash": "1", "kubernetes.io/service-name": "db"}
metadata = {"name": "a", "namespace": "shop", "labels": labels}
resources = [
    {"metadata": metadata, "endpoints": [{"addresses": ["10.0.0.1"]}]},
    build_service("web", "10.0.0.2", {"app": "web"}),
    {"metadata": metadata, "status": {"addresses": [{"address": "10.0.0.3"}]}},
    build_pod("web-1-a", "10.0.0.1", "fd00::1", owner=("ReplicaSet", "web-1"), labels=labels),
]
responses = []
for kind, resource in enumerate(resources):
    resource["metadata"]["resourceVersion"] = "2"
    page = {"metadata": {"resourceVersion": "1", "continue": ""}, "items": [resource]}
    events = [{"type": name, "object": resource} for name in ("DELETED", "ADDED", "BOOKMARK")]
    responses += [f"{kind}{json.dumps(page)}", f"{kind}{''.join(map(json.dumps, events))}"]
(Path(sys.argv[1]) / "cluster").write_text("\0".join(responses))
