"""The stateful packet variables, on short connections with explicit expected values."""

import pytest

from support.captures import MS, SECOND, START_NS, US, build_pcap, space_frames
from support.frames import (
    ACK,
    FIN,
    RST,
    SYN,
    TCP,
    TcpConnection,
    build_ethernet,
    build_ip,
    build_tcp,
    build_udp_frame,
)
from support.programs import get_start_ns, parse_json_lines, run_tpm

FROM_CLIENT = "where srcPort = 40000"


def replay_records(events, records, *options):
    return parse_json_lines(
        run_tpm("replay", "--json", "-E", events, *options, "-", input=build_pcap(records)).stdout
    )


def measure_values(items, records, *options):
    """Returns the values of the `show` items for the client's flow, over the entire capture."""
    events = f"event e {FROM_CLIENT} show {items} per 5tuple every 1h"
    (firing,) = replay_records(events, records, *options)
    assert "partial" not in firing
    return list(firing["values"].values())


def count_lost_and_reordered(records):
    """Returns (lost, reordered), and checks that reading is_lost alone gives the same count."""
    lost, reordered, _ = measure_values("count(is_lost), count(is_reordered), count(rtt)", records)
    assert measure_values("count(is_lost)", records) == [lost]
    return lost, reordered


def make_records(*pairs):
    """Returns records for (time in microseconds, frame) pairs."""
    return [(START_NS + time * US, frame) for time, frame in pairs]


def build_retransmission(endpoint, seq, size, **fields):
    """Returns a segment at `seq`, without changing the next sequence number of `endpoint`."""
    saved_seq, endpoint.seq = endpoint.seq, seq
    frame = endpoint.send(size, **fields)
    endpoint.seq = saved_seq
    return frame


def add_sack_option(frame, left, right):
    """Adds a SACK block to `frame`, an IPv4 ACK without options or payload."""
    option = b"\1\1\5\12" + (left % 2**32).to_bytes(4) + (right % 2**32).to_bytes(4)
    header = frame[34:46] + b"\x80" + frame[47:54]
    return frame[:16] + (52).to_bytes(2) + frame[18:34] + header + option


@pytest.fixture(params=["plain", "wrapping", "ipv6"])
def connection(request):
    """With `wrapping`, the client's sequence numbers pass 2^32 in its second segment."""
    if request.param == "ipv6":
        return TcpConnection(("2001:db8::1", 40000), ("2001:db8::2", 80))
    return TcpConnection(seqs=(2**32 - 1500, 2**31 - 1) if request.param == "wrapping" else (0, 0))


# is_lost and is_reordered


def test_every_kind_of_retransmission_is_lost(connection):
    client = connection.client
    syn, *handshake_tail = connection.build_handshake()
    first = client.seq
    data = [client.send(1000) for _ in range(3)]
    overlapping = build_retransmission(client, first + 2500, 1000)
    client.seq += 500
    fin = client.send(flags=FIN | ACK)
    frames = [
        syn,
        syn,
        *handshake_tail,
        *data,
        data[1],
        build_retransmission(client, first + 10, 20),
        overlapping,
        fin,
        fin,
    ]
    assert count_lost_and_reordered(space_frames(frames)) == (5, 0)


def test_acks_and_resets_use_no_sequence_space(connection):
    frames = [
        *connection.build_handshake(),
        connection.client.send(1000),
        connection.client.send(1000),
    ]
    old = connection.client.seq - 2000
    frames += [
        build_retransmission(connection.client, old, 0),
        build_retransmission(connection.client, old, 0, flags=RST),
    ]
    assert count_lost_and_reordered(space_frames(frames)) == (0, 0)


@pytest.mark.parametrize(("delay", "expected"), [(499, (0, 1)), (501, (1, 0))])
def test_gap_filled_within_the_minimum_rtt_is_reordering(connection, delay, expected):
    syn, synack, ack = connection.build_handshake()
    one, two, three = (connection.client.send(1000) for _ in range(3))
    records = make_records(
        (0, syn), (500, synack), (510, ack), (900, one), (1000, three), (1000 + delay, two)
    )
    assert count_lost_and_reordered(records) == expected


@pytest.mark.parametrize(("delay", "expected"), [(2900, (0, 1)), (3100, (1, 0))])
def test_rtt_defaults_to_3ms_in_mid_connection(delay, expected):
    client = TcpConnection(seqs=(3_000_000_000, 0)).client
    one, two, three = (client.send(1000) for _ in range(3))
    assert (
        count_lost_and_reordered(make_records((0, one), (10, three), (10 + delay, two))) == expected
    )


def test_gap_is_filled_only_once(connection):
    parts = [connection.client.send(1000) for _ in range(7)]
    order = [0, 4, 6, 2, 2, 1, 5, 3, 3, 0]
    assert count_lost_and_reordered(space_frames([parts[index] for index in order], 10 * US)) == (
        3,
        4,
    )


@pytest.mark.parametrize("size", [0, 1])
def test_keep_alives_are_not_lost(connection, size):
    frames = [*connection.build_handshake(), connection.client.send(2000), connection.server.send()]
    frames += [
        build_retransmission(connection.client, connection.client.seq - 1, size),
        connection.server.send(),
    ] * 3
    records = space_frames([*frames, connection.client.send(100)], 10 * SECOND)
    assert count_lost_and_reordered(records) == (0, 0)
    assert measure_values("seq, ack, dup, count(rtt)", records) == [2100, 2000, 0, 2]


def test_window_probes_are_not_lost(connection):
    client, server = connection.client, connection.server
    frames = [*connection.build_handshake(), client.send(2000), server.send(window=0)]
    frames += [build_retransmission(client, client.seq, 1), server.send(window=0)] * 3
    records = space_frames([*frames, server.send(window=5000), client.send(1000)], 200 * MS)
    assert count_lost_and_reordered(records) == (0, 0)
    assert measure_values("min(rwnd), seq, dup", records) == [0, 3000, 0]


def test_offloaded_segment_is_retransmitted_in_smaller_segments(connection):
    frames = connection.build_handshake()
    first = connection.client.seq
    frames += [connection.client.send(60000), connection.server.send(ack=first + 1460)]
    frames += [
        build_retransmission(connection.client, first + 1460 * index, 1460) for index in (1, 2)
    ]
    assert count_lost_and_reordered(space_frames(frames)) == (2, 0)
    assert measure_values("seq, ack", space_frames(frames)) == [60000, 1460]


@pytest.mark.parametrize("closing_flags", [FIN | ACK, RST, None])
@pytest.mark.parametrize("second_start", [10, 2_000_000, 3_000_000_000])
def test_new_connection_on_the_same_ports_resets_state(closing_flags, second_start):
    old, new = TcpConnection(seqs=(1_000_000, 7)), TcpConnection(seqs=(second_start, 99))
    frames = [*old.build_handshake(scale=7), old.client.send(5000), old.server.send(window=1)]
    frames += [old.client.send(flags=closing_flags)] if closing_flags else []
    frames += [*new.build_handshake(), new.client.send(300), new.server.send(window=100)]
    assert count_lost_and_reordered(space_frames(frames)) == (0, 0)
    assert measure_values("seq, ack, min(rwnd)", space_frames(frames)) == [300, 300, 100]


def test_state_survives_two_idle_minutes(connection):
    data = connection.client.send(1000)
    records = [(START_NS, data), (START_NS + 120 * SECOND, data)]
    firings = replay_records("event e when count(is_lost) > 0 show max(iat) per 5tuple", records)
    assert [(get_start_ns(firing), firing["values"]["max(iat)"]) for firing in firings] == [
        (records[1][0], 120)
    ]


# rtt and rwnd


def test_rtt_is_from_a_segment_to_the_ack_for_it(connection):
    client, server = connection.client, connection.server
    syn, synack, ack = connection.build_handshake()
    first = client.seq
    records = make_records(
        (0, syn),
        (100, synack),  # 100
        (130, ack),
        (1000, client.send(1000)),
        (1010, client.send(1000)),
        (1020, client.send(1000)),
        (1210, server.send(ack=first + 2000)),  # 200, for the second segment alone
        (1300, server.send(ack=first + 2000)),  # a duplicate
        (1400, server.send(ack=first + 2500)),  # within a segment
        (1720, server.send(50)),  # 700
    )
    assert measure_values("count(rtt), min(rtt), max(rtt), sum(rtt)", records) == [
        3,
        100e-6,
        700e-6,
        1e-3,
    ]
    (reverse,) = replay_records("event e where srcPort = 80 show count(rtt), max(rtt)", records)
    assert list(reverse["values"].values()) == [1, 30e-6]


def test_retransmitted_data_gives_no_rtt(connection):
    client, server = connection.client, connection.server
    one, two = client.send(1000), client.send(1000)
    ack = server.send()
    records = make_records((0, one), (10, two), (5000, one), (5100, ack), (6000, client.send(9)))
    assert measure_values(
        "count(rtt), max(rtt)", records + make_records((6250, server.send()))
    ) == [1, 250e-6]


def test_retransmitted_last_byte_gives_no_rtt(connection):
    handshake, byte = connection.build_handshake(), connection.client.send(1)
    frames = [
        *handshake,
        byte,
        byte,
        connection.server.send(),
        connection.client.send(1),
        connection.server.send(),
    ]
    assert measure_values("count(rtt), max(rtt)", space_frames(frames)) == [2, 0.001]


@pytest.mark.parametrize("size", [0, 10])
def test_old_ack_does_not_update_rwnd(connection, size):
    frames = connection.build_handshake()
    for _ in range(20):
        frames += [connection.client.send(100), connection.server.send(size, window=900)]
        frames.append(connection.server.send(size, ack=connection.client.seq - 100, window=5))
    assert measure_values("min(rwnd)", space_frames(frames, US)) == [900]


def test_retransmission_after_fully_acked_flights_gives_no_rtt(connection):
    client, server = connection.client, connection.server
    frames = [frame for _ in range(3) for frame in (client.send(1000), server.send())]
    one, two = client.send(1000), client.send(1000)
    assert measure_values(
        "count(rtt)", space_frames([*frames, one, two, one, server.send()], 10 * US)
    ) == [3]


def test_data_that_repeats_its_ack_advertises_in_every_window():
    connections = [TcpConnection(server=("10.0.0.2", port)) for port in (80, 81)]
    frames = [frame for connection in connections for frame in connection.build_handshake()]
    frames += [
        connection.server.send(100, window=700) for _ in range(200) for connection in connections
    ]
    events = f"event e {FROM_CLIENT} show max(rwnd) as last per dstPort every 1ms"
    later = replay_records(events, space_frames(frames, 10 * US))[2:8]
    assert [firing["values"]["last"] for firing in later] == [700] * 6


def test_every_segment_of_a_long_flight_is_timed(connection):
    segment_ends, data = [], []
    for _ in range(3000):
        data.append(connection.client.send(10))
        segment_ends.append(connection.client.seq)
    acks = [connection.server.send(ack=end) for end in segment_ends]
    assert measure_values("count(rtt), min(rtt), max(rtt)", space_frames(data + acks, 10 * US)) == [
        3000,
        0.03,
        0.03,
    ]


def test_sample_falls_in_the_window_of_its_ack(connection):
    records = make_records((9000, connection.client.send(100)), (31000, connection.server.send()))
    (firing,) = replay_records("event e when max(rtt) > 20ms show count() per 5tuple", records)
    assert (get_start_ns(firing), firing["group"]["srcPort"]) == (START_NS + 30 * MS, 40000)
    assert firing["values"] == {"max(rtt)": 0.022, "count()": 0}


@pytest.mark.parametrize(
    ("client_scale", "server_scale", "factor"),
    [(2, 7, 128), (None, 7, 1), (2, None, 1), (0, 15, 2**14)],
)
def test_rwnd_is_scaled_if_both_sides_agree(client_scale, server_scale, factor):
    connection = TcpConnection()
    frames = [
        connection.client.send(flags=SYN, scale=client_scale),
        connection.server.send(flags=SYN | ACK, scale=server_scale, window=500),
        connection.client.send(100),
        connection.server.send(window=1000),
    ]
    assert measure_values("min(rwnd), max(rwnd)", space_frames(frames)) == [500, 1000 * factor]


def test_without_the_handshake_only_a_zero_window_is_known(connection):
    frames = [connection.client.send(100), connection.server.send(window=1000)]
    assert measure_values("max(rwnd)", space_frames(frames)) == [None]
    assert measure_values(
        "max(rwnd), count(rwnd)", space_frames([*frames, connection.server.send(window=0)])
    ) == [0, 1]


def test_scale_lost_to_the_snap_length_is_not_guessed():
    connection = TcpConnection()
    frames = [
        *connection.build_handshake(scale=7),
        connection.client.send(100),
        connection.server.send(window=10),
    ]
    records = space_frames(frame[:54] for frame in frames)
    assert measure_values("count(rwnd < 100)", records) == [0]


# seq, ack and dup


def test_seq_ack_and_dup_at_each_window_end(connection):
    client, server = connection.client, connection.server
    frames = connection.build_handshake()
    first = client.seq
    frames += [client.send(1460) for _ in range(5)]
    records = space_frames(frames + [server.send(ack=first + 1460)] * 4, 10 * US)
    records += make_records((10_000, server.send(ack=first + 2920)), (10_001, client.send()))
    records += make_records((60_000_000, server.send()), (60_000_001, client.send(flags=FIN | ACK)))
    firings = replay_records(f"event e {FROM_CLIENT} show seq, ack, dup per 5tuple", records)
    assert [list(firing["values"].values()) for firing in firings] == [
        [7300, 1460, 4380],
        [7300, 2920, 2920],
        [7300, 7300, 0],
    ]


def test_acks_with_sack_are_duplicates_and_window_updates_are_not():
    connection = TcpConnection()
    frames = connection.build_handshake()
    first = connection.client.seq
    frames += [connection.client.send(1460) for _ in range(4)]
    frames += [connection.server.send(ack=first, window=window) for window in (100, 200)]
    assert measure_values("dup", space_frames(frames)) == [0]
    for window in (300, 400):
        ack = connection.server.send(ack=first, window=window)
        frames.append(add_sack_option(ack, first + 1460, first + 2920))
    assert measure_values("dup, ack", space_frames(frames)) == [2920, 0]


def test_seq_counts_from_the_first_byte_seen_and_never_wraps():
    connection = TcpConnection(seqs=(123456, 0))
    frames = []
    for _ in range(10):
        frames += [connection.client.send(100), connection.server.send()]
        connection.client.seq += 10**9 - 100
    assert measure_values("seq, ack, count(is_lost)", space_frames(frames)) == [
        9 * 10**9 + 100
    ] * 2 + [0]


@pytest.mark.parametrize("guard", ["", "and ttl > 1"])
def test_window_with_only_an_ack_still_has_seq(connection, guard):
    records = make_records((0, connection.client.send(700)), (15_000, connection.server.send()))
    firings = replay_records(
        f"event e {FROM_CLIENT} {guard} show seq, count(rtt) per 5tuple", records
    )
    assert [list(firing["values"].values()) for firing in firings] == [[700, 0], [700, 1]]


def test_ended_flows_use_no_group_memory():
    connections = (
        TcpConnection(("10.0.0.1", port), ("10.0.0.2", 80)) for port in range(20000, 40001)
    )
    records = space_frames((connection.client.send(700) for connection in connections), 100 * US)
    firings = replay_records("event e when seq = 700 per 5tuple", records, "--group-memory", "1MiB")
    assert len(firings) == len(records)
    assert not any("partial" in firing for firing in firings)


def test_keep_shows_an_idle_flow_with_its_state(connection):
    records = make_records((0, connection.client.send(700)), (100_000, build_udp_frame()))
    events = f"event e {FROM_CLIENT} show seq, count(), prev(count()) per 5tuple keep 25ms"
    values = [list(firing["values"].values()) for firing in replay_records(events, records)]
    assert values[:3] == [[700, 1, 0], [700, 0, 1], [700, 0, 0]]
    assert len(values) == 5  # three that are kept, and one more for prev


# is_burst, iat and gap


def test_burst_starts_at_the_fourth_closely_spaced_packet():
    frame = build_udp_frame(src_port=40000)
    records = make_records(*((time, frame) for time in (0, 100, 200, 300, 400, 501, 502, 503, 504)))
    assert measure_values("count(is_burst)", records) == [3]
    assert measure_values("count(is_burst)", records, "--burst-packets", "2") == [7]
    assert measure_values("count(is_burst)", records, "--burst-gap", "50us") == [1]


def test_lost_segment_is_in_a_burst_if_its_first_transmission_was(connection):
    data = [connection.client.send(1000) for _ in range(6)]
    records = space_frames(data, 10 * US)
    records += space_frames(
        [data[4], data[0], data[1], data[2], data[2]], 10 * US, START_NS + 50 * MS
    )
    assert measure_values("count(is_lost), count(is_lost and is_burst)", records) == [5, 1]


def test_iat_and_gap_are_per_flow():
    client_frame, other_frame = (
        build_udp_frame(src_port=40000),
        build_ethernet(build_ip("10.0.0.3", "10.0.0.4", TCP, build_tcp(1, 2))),
    )
    records = make_records(
        (0, client_frame),
        (1, other_frame),
        (2, other_frame),
        (30, client_frame),
        (100, client_frame),
    )
    values = measure_values("count(iat), min(iat), max(iat), min(gap), max(gap)", records)
    assert values == [2, 30e-6, 70e-6, 0, 2]


def test_divided_time_keeps_fractional_nanoseconds():
    records = [(START_NS + ns, build_udp_frame(src_port=40000)) for ns in (0, 400, 500)]
    values = measure_values("sum(iat / 1000), avg(iat * 0.001), stddev(iat / 1000)", records)
    assert values == pytest.approx([0.5e-9, 0.25e-9, 0.15e-9], rel=1e-6, abs=0)


def test_time_that_steps_back_makes_no_negative_interval(connection):
    records = make_records(
        (500, connection.client.send(10)),
        (100, connection.client.send(10)),
        (50, connection.server.send()),
    )
    assert measure_values("count(), min(iat), max(iat), max(rtt)", records) == [2, 0, 0, 0]
