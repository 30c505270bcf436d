"""Runs each recipe of docs/cookbook.md on one capture that has a known answer to all of them."""

import re
from struct import pack

import pytest

from support.captures import MS, SECOND, START_NS, US, space_frames, write_pcap
from support.frames import (
    ACK,
    ICMP,
    RST,
    SYN,
    UDP,
    TcpConnection,
    build_ethernet,
    build_ip,
    build_udp,
    build_udp_frame,
)
from support.programs import ROOT, TEM, TPM, parse_json_lines, run_command

PAGE = (ROOT / "docs/cookbook.md").read_text()
RECIPES = {
    re.search(r"^event (\w+)", text, re.M)[1]: text
    for text in re.findall(r"^```events\n(.*?)^```", PAGE, re.M | re.S)
}
WEB, CHECKOUT, REPORTS = "10.0.1.1", "10.0.2.1", "10.0.3.1"
RESOLVER, ROUTER = "10.9.0.53", "10.9.0.1"


def build_datagram(src, dst, src_port, dst_port, data=b"", **ip_fields):
    return build_ethernet(build_ip(src, dst, UDP, build_udp(src_port, dst_port, data), **ip_fields))


def generate_bulk():
    """100 KB within a tenant and 50 KB between two, then 18 KB from three senders in 100 us."""
    frames = [build_udp_frame(WEB, CHECKOUT, volume=1000)] * 100
    frames += [build_udp_frame(REPORTS, CHECKOUT, volume=1000)] * 50
    burst = [build_udp_frame(f"10.8.0.{n % 3}", "10.8.1.1", volume=1500) for n in range(12)]
    return space_frames(frames, 10 * MS) + space_frames(burst, 5 * US, START_NS + 300 * MS)


def generate_tcp():
    def connect(server, port):
        return TcpConnection(("10.7.0.1", 40000), (server, port))

    lossy, slow = connect(WEB, 80), connect(CHECKOUT, 443)
    refused, ignored = connect(CHECKOUT, 8443), connect(REPORTS, 5432)
    handshake, segments = lossy.build_handshake(), [lossy.client.send(100) for _ in range(20)]
    return [
        *space_frames(handshake, MS),
        *space_frames(segments, MS, START_NS + 10 * MS),
        *space_frames(segments[-3:], MS, START_NS + SECOND),
        *space_frames(slow.build_handshake(), 20 * MS),
        *space_frames([refused.client.send(flags=SYN), refused.server.send(flags=RST | ACK)]),
        *space_frames([ignored.client.send(flags=SYN)] * 2, SECOND),
    ]


def generate_dns():
    records = []
    for query_id, (rcode, latency_ms) in enumerate([(0, 1), (3, 1), (3, 2), (2, 400)]):
        query, response = (pack("!HH8x", query_id, flags) for flags in (0x0100, 0x8180 | rcode))
        frames = [
            build_datagram("10.7.0.1", RESOLVER, 50000, 53, query),
            build_datagram(RESOLVER, "10.7.0.1", 53, 50000, response),
        ]
        records += space_frames(frames, latency_ms * MS, START_NS + query_id * 10 * MS)
    return records


def generate_others():
    too_big = pack("!BBHHH", 3, 4, 0, 0, 1400) + build_udp_frame("10.7.0.1", "192.0.2.1")[14:42]
    frames = [
        build_ethernet(build_ip(ROUTER, "10.7.0.1", ICMP, too_big)),
        build_datagram("10.6.0.1", "10.6.0.9", 20000, 20000, dscp=46),
        *[build_datagram("10.6.0.2", "10.6.0.9", 20000, 20000, dscp=10)] * 2,
        build_datagram("10.7.0.2", "203.0.113.5", 50000, 443),
        build_datagram("10.7.0.3", "198.51.100.8", 50000, 443),
    ]
    steady, stopping = (build_datagram(f"10.5.0.{n}", "10.5.0.9", 514, 514) for n in (1, 2))
    return [
        *space_frames(frames),
        *space_frames([steady] * 3, SECOND),
        *space_frames([stopping] * 2, SECOND),
    ]


RECORDS = sorted(generate_bulk() + generate_tcp() + generate_dns() + generate_others())
TOTAL_BYTES = sum(len(frame) - 14 for _, frame in RECORDS)

# For each recipe, its firings in order: the group's values, then the reported values.
ANSWERS = {
    "top_senders": [(WEB, 100_040, 100_040 / TOTAL_BYTES), (REPORTS, 50_000, 50_000 / TOTAL_BYTES)],
    "tenant_traffic": [("finance", "shop", 50_000), ("shop", "shop", 100_000)],
    "burst": [("10.8.1.1", 18_000 / 100e-6, 18_000, 3)],
    "lossy_path": [("10.7.0.1", WEB, 3 / 25, 3)],
    "failed_connections": [(5432, "reports", 0, 1), (8443, "checkout", 1, 0)],
    "slow_handshake": [("checkout", 0.02)],
    "dns_errors": [(RESOLVER, 2, 1), (RESOLVER, 3, 2)],
    "slow_dns": [(RESOLVER, 1, 0.4, 4)],
    "too_big": [(ROUTER, "10.7.0.1", 1)],
    "unmarked_voice": [("10.6.0.2", 10, 2)],
    "blocked_contact": [("10.7.0.2", "203.0.113.5", 1)],
    "silent_exporter": [("10.5.0.2", 0)],
}


def test_every_recipe_has_an_answer():
    assert RECIPES.keys() == ANSWERS.keys() and len(RECIPES) == PAGE.count("\n## ")


@pytest.mark.parametrize("program", [TPM, TEM], ids=["tpm", "tem"])
@pytest.mark.parametrize("name", RECIPES)
def test_recipe_gives_the_answer(name, program, tmp_path):
    (tmp_path / "recipe.events").write_text(RECIPES[name])
    (tmp_path / "inventory.csv").write_text(re.search(r"^```csv\n(.*?)^```", PAGE, re.M | re.S)[1])
    (tmp_path / "blocked.txt").write_text("203.0.113.0/24\n198.51.100.7\n")
    write_pcap(tmp_path / "traffic.pcap", RECORDS)
    arguments = re.search(r"^tpm (replay .*)", PAGE, re.M)[1].split()
    result = run_command(program, *arguments, "--json", cwd=tmp_path)
    firings = parse_json_lines(result.stdout)
    assert [(*firing["group"].values(), *firing["values"].values()) for firing in firings] == [
        pytest.approx(answer) for answer in ANSWERS[name]
    ]
    assert "warning" not in result.stderr and not any("partial" in firing for firing in firings)
