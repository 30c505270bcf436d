"""Incidents and templates."""

import re

import pytest

from support.captures import MS, START_NS, space_frames, write_pcap
from support.frames import build_udp_frame
from support.paced_monitor import start_paced_monitor
from support.programs import TEM, TPM, Controller, get_start_ns, run_command, run_replay, wait_until
from support.web import find_free_address, render_page

both_programs = pytest.mark.parametrize("program", [TPM, TEM], ids=["tpm", "tem"])


def write_capture(tmp_path, *milliseconds, **flow):
    return write_pcap(
        tmp_path / "a.pcap", [(START_NS + ms * MS, build_udp_frame(**flow)) for ms in milliseconds]
    )


@both_programs
def test_incident_opens_after_for_and_closes_after_hold(program, tmp_path):
    times = [0, 10, *range(100, 200, 10), 240, 400, 410, 420, 900]
    event = "event e when count() > 0 for 30ms hold 50ms"
    lines = run_command(
        program, "replay", "-E", event, write_capture(tmp_path, *times)
    ).stdout.splitlines()
    changes = [(line[20:23], line.split()[2]) for line in lines[1:]]
    assert changes == [("120", "open"), ("300", "closed"), ("420", "open"), ("480", "closed")]
    assert "11 firings" in lines[2]


@both_programs
def test_replay_installs_a_template_for_its_duration_and_only_prints_hooks(program, tmp_path):
    events = """
        event big when max(volume) > 500 per dstIP then install who lasting 30ms, notify page
        template who where dstIP = $dstIP show count() per srcIP
    """
    records = [
        (START_NS + ms * MS, build_udp_frame(volume=900 if ms == 15 else 100))
        for ms in range(5, 99, 10)
    ]
    path = write_pcap(
        tmp_path / "a.pcap", records + [(START_NS + 99 * MS, build_udp_frame(dst="10.9.9.9"))]
    )
    installed = [
        firing for firing in run_replay(events, path, program=program) if firing["event"] != "big"
    ]
    assert [(get_start_ns(firing) - START_NS) // MS for firing in installed] == [20, 30, 40]
    assert all(
        firing["event"].startswith("who.") and "partial" not in firing for firing in installed
    )
    assert "would notify page" in run_command(program, "replay", "-E", events, path).stderr


@both_programs
def test_replay_prints_close_hooks(program, tmp_path):
    event = "event e when count() > 0 then notify block on close notify unblock"
    stderr = run_command(program, "replay", "-E", event, write_capture(tmp_path, 0, 10)).stderr
    actions = [line.split(" would ")[1] for line in stderr.splitlines() if " would " in line]
    assert actions == ["notify block", "notify unblock on close"]


def test_installed_templates_are_capped(tmp_path):
    events = """
        event any when count() > 0 per srcIP then install one lasting 1s
        template one where srcIP = $srcIP when count() > 0
    """
    frames = [build_udp_frame(f"10.1.0.{n}") for n in range(150)]
    path = write_pcap(
        tmp_path / "a.pcap", [(START_NS + ms * MS, f) for ms in (0, 10) for f in frames]
    )
    assert len({firing["event"] for firing in run_replay(events, path)}) == 1 + 100


@both_programs
@pytest.mark.parametrize(
    ("condition", "peak"),
    [("{} > 1", 900), ("{} < 1000", 100), ("1000 > {}", 100), ("not {} > 1000", 100)],
)
def test_peak_is_the_furthest_past_the_threshold(program, tmp_path, condition, peak):
    records = space_frames(
        [build_udp_frame(volume=volume) for volume in (50, 300, 900, 100, 500, 50)], 10 * MS
    )
    event = f"event e where volume > 50 when {condition.format('avg(volume)')} per dstIP"
    output = run_command(
        program, "replay", "-E", event, write_pcap(tmp_path / "a.pcap", records)
    ).stdout
    assert "4 firings in 40ms" in output and output.endswith(f"  peak avg(volume)={peak}B\n")


def test_first_peak_and_last_values_are_shown(processes, scratch):
    address = find_free_address()
    controller = Controller(processes, "--http", address)
    controller.add_events("event big when max(volume) > 200 every 50ms hold 1h")
    subscriber = processes.start(TEM, "watch", "--state", controller.state_directory)
    subscriber.wait_for_text("watching")

    def start_host(volume):
        options = controller.get_host_options(f"web{volume}", "10.0.0.2")
        frames = [build_udp_frame(volume=volume)]
        return start_paced_monitor(processes, *options, "--core-memory=16MB", frames=frames)

    def wait_for_latest_value(volume):
        def get_incident():
            rows = controller.query("history", "--event", "big")
            return rows and rows[0]["values"] == {"max(volume)": volume} and rows[0]

        return wait_until(get_incident)

    start_host(300)
    wait_for_latest_value(300)
    peak_host = start_host(900)
    start_host(500)
    wait_for_latest_value(900)
    peak_host.stop()
    incident = wait_for_latest_value(500)
    assert incident["time"] < incident["peak"] < incident["last"]
    # A host that is slow to start has a blind incident, which the filter leaves out.
    table = controller.run_tem("history", "--event", "big").stdout
    assert re.search(r"PEAK.*\n.* open +big +max\(volume\)=900", table)
    shown = controller.run_tem("show", incident["incident"]).stdout
    assert re.findall(r"^(\w+) +\S+Z  max\(volume\)=(\d+)B$", shown, re.M) == [
        ("first", "300"),
        ("peak", "900"),
        ("last", "500"),
    ]
    assert re.search(r"\(volume\)=500B .* peak max\(volume\)=900", controller.run_tem("top").stdout)
    page = render_page(address, incident["incident"], scratch)
    rows = re.findall(r">(First|Peak|Last)</td>.*?max\(volume\) = (\d+)", page)
    assert rows == [("First", "300"), ("Peak", "900"), ("Last", "500")]
    controller.run_tem("remove", "big")
    subscriber.wait_for_text("peak max(volume)=900")
