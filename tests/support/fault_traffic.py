"""For each alerting event in events/, traffic that has its fault and traffic that lacks it."""

from support.captures import MS, SECOND, US
from support.frames import (
    ACK,
    FIN,
    ICMP,
    RST,
    SYN,
    TCP,
    UDP,
    TcpConnection,
    build_dns,
    build_ethernet,
    build_icmp,
    build_ip,
    build_tcp,
    build_udp,
    build_udp_frame,
)

FAULT_GENERATORS = {}
JUMBO_BYTES = 65000  # with a short snap length, a few frames stand for much traffic


def register_generator(generator):
    """Registers generate_EVENT(has_fault), which returns records with times from START_NS."""
    FAULT_GENERATORS[generator.__name__.removeprefix("generate_")] = generator
    return generator


def spread_frames(frames, duration_ns, start_ns=0):
    return [(start_ns + n * duration_ns // len(frames), frame) for n, frame in enumerate(frames)]


def generate_stream(mbps, duration_ns=SECOND, start_ns=0, **flow):
    count = round(mbps * 1e6 / 8 * duration_ns / SECOND / JUMBO_BYTES)
    return spread_frames(
        [build_udp_frame(volume=JUMBO_BYTES, **flow)] * count, duration_ns, start_ns
    )


def build_segment(src, dst, port, flags=SYN, src_port=40000, data=b""):
    return build_ethernet(build_ip(src, dst, TCP, build_tcp(src_port, port, data, flags=flags)))


@register_generator
def generate_heavy_hitter(has_fault):
    return generate_stream(1200 if has_fault else 800, 200 * MS)


@register_generator
def generate_heavy_share(has_fault):
    rates = [100, 20, 20, 20, 20] if has_fault else [36] * 5
    return [r for n, mbps in enumerate(rates) for r in generate_stream(mbps, src=f"10.1.0.{n}")]


@register_generator
def generate_superspreader(has_fault):
    return spread_frames(
        [build_segment("10.0.0.1", f"10.1.0.{n if has_fault else n % 9}", 80) for n in range(250)],
        SECOND,
    )


@register_generator
def generate_port_scan(has_fault):
    return spread_frames(
        [
            build_segment("10.0.0.1", "10.0.0.2", n if has_fault else 80, src_port=2000 + n)
            for n in range(200)
        ],
        SECOND,
    )


@register_generator
def generate_syn_flood(has_fault):
    flags = [SYN] if has_fault else [SYN, FIN | ACK]
    return spread_frames(
        [
            build_segment("10.0.0.1", "10.0.0.2", 80, f, 2000 + n)
            for n in range(1500)
            for f in flags
        ],
        SECOND,
    )


@register_generator
def generate_dns_amplification(has_fault):
    responses = [
        build_udp_frame(f"10.1.0.{n % 50}", src_port=53, volume=3000 if has_fault else 300)
        for n in range(5000)
    ]
    return spread_frames(responses, SECOND)


@register_generator
def generate_slowloris(has_fault):
    request = bytes(20 if has_fault else 400)
    return spread_frames(
        [build_segment("10.0.0.1", "10.0.0.2", 80, ACK, 2000 + n, request) for n in range(150)],
        SECOND,
    )


@register_generator
def generate_traffic_change(has_fault):
    return generate_stream(50, 3 * SECOND) + generate_stream(
        300 if has_fault else 60, start_ns=3 * SECOND
    )


@register_generator
def generate_source_entropy(has_fault):
    def generate_second(index, source_count):
        return spread_frames(
            [build_udp_frame(f"10.1.0.{n % source_count}") for n in range(1200)],
            SECOND,
            index * SECOND,
        )

    return (
        generate_second(0, 4) + generate_second(1, 4) + generate_second(2, 200 if has_fault else 5)
    )


@register_generator
def generate_microburst(has_fault):
    frames = [build_udp_frame(volume=JUMBO_BYTES)] * 4
    return spread_frames(frames, 100 * US if has_fault else MS)


@register_generator
def generate_incast(has_fault):
    return spread_frames(
        [
            build_udp_frame(f"10.1.0.{n if has_fault else n % 3}", volume=JUMBO_BYTES)
            for n in range(24)
        ],
        5 * MS,
    )


@register_generator
def generate_ecn_marking(has_fault):
    codepoints = [3 if n % (10 if has_fault else 100) == 0 else 2 for n in range(300)]
    return spread_frames(
        [
            build_ethernet(build_ip("10.0.0.1", "10.0.0.2", UDP, build_udp(1, 2), ecn=ecn))
            for ecn in codepoints
        ],
        50 * MS,
    )


@register_generator
def generate_rtt_tail(has_fault):
    connection, records, now_ns = TcpConnection(), [], 0
    for index in range(150):
        rtt = 80 * MS if has_fault and index % 50 == 0 else MS
        records += [(now_ns, connection.client.send(100)), (now_ns + rtt, connection.server.send())]
        now_ns += rtt + US
    return records


@register_generator
def generate_reordering(has_fault):
    connection = TcpConnection()
    frames = [connection.client.send(100) for _ in range(400)]
    for index in range(5, 400, 20) if has_fault else ():
        frames[index], frames[index + 1] = frames[index + 1], frames[index]
    return spread_frames(frames, 40 * MS)


@register_generator
def generate_zero_window(has_fault):
    connection = TcpConnection()
    frames = [
        *connection.build_handshake(),
        connection.client.send(100),
        connection.server.send(window=0 if has_fault else 100),
    ]
    return spread_frames(frames, MS) + [(20 * MS, connection.server.send(window=5000))]


@register_generator
def generate_black_hole(has_fault):
    connection = TcpConnection()
    data = connection.client.send(100)
    retransmissions = [(ms * MS, data) for ms in (0, 200, 600, 1400)]
    ack_records = [
        (1500 * MS, connection.server.send()),
        (1600 * MS, connection.client.send(9)),
        (1601 * MS, connection.server.send()),
    ]
    return retransmissions + ([] if has_fault else ack_records)


@register_generator
def generate_silent_flow(has_fault):
    connection = TcpConnection()
    frames = [connection.client.send(10) for _ in range(200)] + [
        connection.client.send(flags=FIN | ACK)
    ] * (not has_fault)
    return spread_frames(frames, SECOND) + [(2500 * MS, build_udp_frame())]


@register_generator
def generate_tenant_load(has_fault):
    rates = [120, 120, 120 if has_fault else 10, 10, 10, 10]
    return [r for n, mbps in enumerate(rates) for r in generate_stream(mbps, src=f"10.1.0.{n}")]


@register_generator
def generate_load_imbalance(has_fault):
    rates = [130, 10, 10, 10] if has_fault else [42, 38, 40, 40]
    return [r for n, mbps in enumerate(rates) for r in generate_stream(mbps, dst=f"10.1.0.{n}")]


@register_generator
def generate_load_outlier(has_fault):
    rates = [100 if has_fault else 13] + [11, 12, 13] * 7
    return [r for n, mbps in enumerate(rates) for r in generate_stream(mbps, src=f"10.1.0.{n}")]


def open_connections(answer):
    """Returns six SYNs, each followed by answer(connection, syn), whose times are offsets."""
    records = []
    for index in range(6):
        connection = TcpConnection(client=("10.0.0.1", 40000 + index))
        syn = connection.client.send(flags=SYN)
        records += [(index * MS + offset, f) for offset, f in [(0, syn), *answer(connection, syn)]]
    return records


@register_generator
def generate_refused_connections(has_fault):
    def answer(connection, _):
        accepted = [] if has_fault else [(100 * US, connection.server.send(flags=SYN | ACK))]
        return [*accepted, (200 * US, connection.server.send(flags=RST | ACK))]

    return open_connections(answer)


@register_generator
def generate_unanswered_connections(has_fault):
    def answer(connection, syn):
        accepted = [] if has_fault else [(100 * US, connection.server.send(flags=SYN | ACK))]
        return [*accepted, (SECOND, syn)]

    return open_connections(answer)


@register_generator
def generate_slow_handshakes(has_fault):
    delay = (150 if has_fault else 50) * MS
    return open_connections(
        lambda connection, _: [(delay, connection.server.send(flags=SYN | ACK))]
    )


def exchange_dns(rcode, latency_ns):
    def build_frame(addresses, ports, message):
        return build_ethernet(build_ip(*addresses, UDP, build_udp(*ports, message)))

    addresses, ports = ("10.0.0.1", "10.0.0.2"), (40000, 53)
    queries = [build_frame(addresses, ports, build_dns(n)) for n in range(10)]
    responses = [build_frame(addresses[::-1], ports[::-1], build_dns(n, rcode)) for n in range(10)]
    return spread_frames(queries, 10 * MS) + spread_frames(responses, 10 * MS, latency_ns)


@register_generator
def generate_dns_errors(has_fault):
    return exchange_dns(2 if has_fault else 3, MS)


@register_generator
def generate_slow_dns(has_fault):
    return exchange_dns(0, (400 if has_fault else 100) * MS)


@register_generator
def generate_unreachables(has_fault):
    message = build_icmp(3, 1 if has_fault else 4)
    return spread_frames([build_ethernet(build_ip("10.0.0.1", "10.0.0.2", ICMP, message))] * 6, MS)


@register_generator
def generate_roce_congestion(has_fault):
    header = bytes([0x81 if has_fault else 0x04]) + bytes(31)
    frame = build_ethernet(build_ip("10.0.0.1", "10.0.0.2", UDP, build_udp(50000, 4791, header)))
    return spread_frames([frame] * 150, 100 * MS)
