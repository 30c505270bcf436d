"""Live monitors on real kernel traffic, against what was sent, the kernel's counters and tshark."""

from collections import defaultdict
from decimal import Decimal

import pytest

from support.captures import MS, SECOND
from support.programs import TPM, get_start_ns, run_command, run_replay
from support.testbed import Testbed
from support.traffic import send_datagrams, send_within_window, wait_until_delivered

THRESHOLDS = """
event over_599        when sum(volume) > 599KB every 500ms
event over_600        when sum(volume) > 600KB every 500ms
event sender_over_599 when sum(volume) > 599KB every 500ms per srcIP
event sender_over_600 when sum(volume) > 600KB every 500ms per srcIP
event sent_over_599   when sum(volume) > 599KB every 500ms at source
"""


def test_600_kb_that_three_monitors_see_count_once(network, processes, traffic):
    _, a, b, c = network.add_switched_hosts("10.0.0.1/24", "10.0.0.2/24", "10.0.0.3/24")
    senders = [traffic.connect_udp(a, receiver, 9000) for receiver in (b, c)]
    testbed = Testbed(network, processes, {"a": a, "b": b, "c": c})
    testbed.add_events(THRESHOLDS)

    start = send_within_window(500, lambda: [send_datagrams(sender, 300) for sender in senders])
    testbed.wait_for_watermark(start + 500 * MS)

    expected_hosts = {"over_599": ["b", "c"], "sender_over_599": ["b", "c"], "sent_over_599": ["a"]}
    for event, hosts in expected_hosts.items():
        [firing] = testbed.subscriber.wait_until(
            lambda event=event: testbed.read_firings(event, start), event
        )
        assert firing["values"] == {"sum(volume)": 600_000}
        assert sorted(firing["hosts"]) == hosts
        assert not firing.get("partial")
    testbed.stop()
    assert (
        testbed.read_firings("over_600", start)
        == testbed.read_firings("sender_over_600", start)
        == []
    )


LOSS_AND_RTT = """
event losses where dstPort = 5001 show count(is_lost) as lost every 100ms
event timing where dstPort = 5001 when count(rtt) > 0 every 1ms
  show min(rtt) as min_rtt, max(rtt) as max_rtt, sum(rtt) as total
"""


def run_tshark(capture, condition, *fields):
    options = [text for field in fields for text in ("-e", field)]
    lines = run_command("tshark", "-n", "-r", capture, "-Y", condition, "-Tfields", *options).stdout
    return [[Decimal(text or 0) for text in line.split("\t")] for line in lines.splitlines()]


def read_tshark_rtts(capture):
    """Returns RTTs by the ACK's 1 ms window, without ACKs that cover retransmitted data."""
    fields = ("frame.time_epoch", "tcp.dstport", "tcp.seq", "tcp.nxtseq", "tcp.ack")
    rtts, sent, acknowledged, retransmitted = defaultdict(list), 0, 0, set()
    for time, port, seq, end, ack, rtt in run_tshark(
        capture, "tcp", *fields, "tcp.analysis.ack_rtt"
    ):
        if port == 5001:
            retransmitted |= {seq} if seq < min(end, sent) else set()
            sent = max(sent, end)
        elif ack > acknowledged:
            if rtt and not any(acknowledged <= seq < ack for seq in retransmitted):
                rtts[int(time * SECOND) // MS * MS].append(float(rtt))
            acknowledged = ack
    return rtts


def test_losses_match_the_kernel_and_rtts_match_tshark(network, processes, traffic, scratch):
    switch, sender, receiver = network.add_switched_hosts("10.0.0.1/24", "10.0.0.2/24")
    # At this rate a 1 ms window has few samples, so their min, max and sum determine each one.
    switch.throttle("port1", "rate 16mbit burst 3k limit 12k")
    tcpdump = sender.start_capture(processes, scratch / "sender.pcap", "tcp")
    options = ["--interface", "eth0", "--json", "-E", LOSS_AND_RTT]
    monitor = processes.start(*sender.prefix, TPM, "run", *options)
    monitor.wait_until(lambda: len(monitor.read_firings("losses")) > 1, "a complete window")

    connection = traffic.connect_tcp(sender, receiver, 5001)
    connection.sendall(bytes(3_000_000))
    wait_until_delivered(connection)
    window_count = len(monitor.read_firings("losses"))
    monitor.wait_until(
        lambda: len(monitor.read_firings("losses")) > window_count + 2, "the last ACK's window"
    )
    monitor.stop()
    assert "\n0 packets dropped by kernel" in tcpdump.stop().stderr

    lost_count = sum(firing["values"]["lost"] for firing in monitor.read_firings("losses"))
    assert lost_count == sender.read_counter("TcpRetransSegs") > 10

    # On the capture, whose timestamps tshark has too, every sample is the same.
    expected = read_tshark_rtts(scratch / "sender.pcap")
    replayed = [
        f for f in run_replay(LOSS_AND_RTT, scratch / "sender.pcap") if f["event"] == "timing"
    ]
    assert len(replayed) == len(expected) > 100
    for firing in replayed:
        rtts = expected[get_start_ns(firing)]
        summary = {
            "count(rtt)": len(rtts),
            "min_rtt": min(rtts),
            "max_rtt": max(rtts),
            "total": sum(rtts),
        }
        assert firing["values"] == pytest.approx(summary, abs=1e-10)

    # The kernel timestamps an outgoing packet separately for each capture, about 1 us apart.
    samples = [rtt for rtts in expected.values() for rtt in rtts]
    live = [firing["values"] for firing in monitor.read_firings("timing")]
    assert sum(values["count(rtt)"] for values in live) == len(samples)
    total = sum(values["total"] for values in live)
    assert total == pytest.approx(sum(samples), abs=20e-6 * len(samples))
    print(f"{lost_count} retransmissions, {len(samples)} RTT samples")
