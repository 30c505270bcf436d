"""The use cases of examples/usecases, on real kernel traffic."""

import runpy

from support.programs import ROOT, get_start_ns

CASES = runpy.run_path(ROOT / "examples/usecases/run.py")["CASES"]


def test_hook_enables_pacing_and_losses_decrease(network, processes, traffic):
    result = CASES["pacing"](network, processes, traffic)
    assert result.firing["group"] == {"srcIP": "10.0.128.1"}
    assert result.lost_in_bursts > 40
    assert result.lost_when_paced < result.lost_in_bursts / 4


def test_congestion_is_traced_to_a_short_udp_flow(network, processes, traffic):
    result = CASES["congestion"](network, processes, traffic)
    assert result.congestion["group"]["dstPort"] == 5001
    flow_fields = {
        "srcIP": "10.0.0.2",
        "dstIP": "10.0.0.3",
        "srcPort": result.udp_port,
        "dstPort": 9000,
    }
    assert result.reactive["group"] == result.proactive["group"] == flow_fields | {"protocol": 17}
    assert get_start_ns(result.proactive) <= get_start_ns(result.reactive)


def test_service_total_crosses_a_threshold_in_10_ms(network, processes, traffic):
    result = CASES["service_total"](network, processes, traffic)
    assert result.one_server == []
    [firing] = result.three_servers
    assert firing["values"] == {"sum(volume)": 120_000}
    assert firing["interval_ms"] == 10
    assert sorted(firing["hosts"]) == ["web1", "web2", "web3"]
