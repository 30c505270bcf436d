"""Loading the pods of a real kube-apiserver; needs what `./dev integration` installs."""

import os
import re
import sys
import tempfile
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from support.kube_apiserver import PROGRAM_DIRECTORY, ApiServer
from support.kubernetes import build_pod, build_service
from support.programs import Controller, ProcessManager, wait_until

POD_COUNT = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
NAMESPACE_COUNT = 100
PODS_PER_WORKLOAD = 20


def build_running_pod(index: int) -> Any:
    """Returns a Deployment's pod with the container, conditions and statuses of a running one."""
    workload_index = index // PODS_PER_WORKLOAD
    name, time = f"app{workload_index}", "2025-01-01T00:00:00Z"
    container = {
        "name": name,
        "image": f"shop/{name}:1.2.3",
        "env": [{"name": f"SETTING_{number}", "value": "value"} for number in range(5)],
        "ports": [{"containerPort": 8080}],
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
    }
    pod = build_pod(
        f"{name}-5d8f7c9b64-{index:06}",
        str(ip_address("10.128.0.0") + index),
        namespace=f"team{workload_index % NAMESPACE_COUNT}",
        owner=("ReplicaSet", f"{name}-5d8f7c9b64"),
        labels={"app": name, "pod-template-hash": "5d8f7c9b64"},
        spec={"nodeName": f"node{index % 2000}", "containers": [container]},
    )
    conditions = ("Initialized", "Ready", "ContainersReady", "PodScheduled")
    pod["status"]["conditions"] = [
        {"type": condition, "status": "True", "lastTransitionTime": time}
        for condition in conditions
    ]
    state = {"running": {"startedAt": time}}
    pod["status"]["containerStatuses"] = [
        {"name": name, "ready": True, "state": state, "containerID": f"containerd://{index:064x}"}
    ]
    return pod


def read_cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def main() -> None:
    if not PROGRAM_DIRECTORY.exists():
        raise SystemExit("run `./dev integration` first, which installs kube-apiserver and etcd")
    with (
        tempfile.TemporaryDirectory(prefix="trumpet-") as directory,
        ProcessManager(directory, show_logs=False) as processes,
    ):
        api = ApiServer(processes)
        api.store_pods(map(build_running_pod, range(POD_COUNT)))
        api.start()
        for index in range(NAMESPACE_COUNT):
            api.create({"kind": "Namespace", "metadata": {"name": f"team{index}"}})
            api.create(build_service(f"app{index}", "None", {"app": f"app{index}"}, f"team{index}"))
        kubeconfig = api.write_kubeconfig(Path(directory))
        server_pids = api.process.pid, api.etcd.pid
        server_seconds = -sum(map(read_cpu_seconds, server_pids))
        process = Controller(processes, "--kubernetes", "--kubeconfig", kubeconfig).process
        pattern = re.compile(r"loaded (\d+) pods.* in ([\d.]+) s")
        loaded = wait_until(lambda: pattern.search(process.stderr), "the list", timeout=600)
        server_seconds += sum(map(read_cpu_seconds, server_pids))
        peak_kb = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]
        print(f"{'pods':>8} {'s':>6} {'CPU s of tem':>13} {'of the server':>14} {'MB of tem':>10}")
        print(
            f"{int(loaded[1]):8,} {loaded[2]:>6} {read_cpu_seconds(process.pid):13.2f}"
            f" {server_seconds:14.2f} {int(peak_kb) / 1000:10.0f}"
        )


if __name__ == "__main__":
    main()
