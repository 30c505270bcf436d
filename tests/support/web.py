"""HTTP to the programs' servers on loopback."""

import json
import socket
import urllib.error
import urllib.request

from support.programs import find_free_port, run_command


def find_free_address():
    return f"127.0.0.1:{find_free_port(socket.SOCK_STREAM)}"


def fetch_http(address, path, method="GET", **headers):
    """Returns the status and the body. The status is None if nothing listens."""
    request = urllib.request.Request(f"http://{address}{path}", headers=headers, method=method)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.status, response.read().decode(errors="replace")
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except urllib.error.URLError:
        return None, ""


def start_prometheus(processes, **targets):
    """Starts Prometheus with a job for each named address, and returns its own address."""
    address, directory = find_free_address(), processes.directory
    jobs = [
        {"job_name": job, "static_configs": [{"targets": [target]}]}
        for job, target in targets.items()
    ]
    (directory / "prometheus.yml").write_text(
        json.dumps({"global": {"scrape_interval": "200ms"}, "scrape_configs": jobs})
    )
    files = [f"--config.file={directory}/prometheus.yml", f"--storage.tsdb.path={directory}/tsdb"]
    processes.start("prometheus", *files, f"--web.listen-address={address}")
    return address


def render_page(address, incident, scratch):
    """Returns the DOM of the page for that incident, after Chromium has run its scripts."""
    options = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={scratch}/browser"]
    # Chromium can reach only the page's server.
    options += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    options += ["--disable-background-networking", "--virtual-time-budget=2500", "--dump-dom"]
    return run_command("chromium", *options, f"http://{address}/#{incident}").stdout
