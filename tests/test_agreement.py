"""`tpm replay` and `tem replay` must match the reference on seeded random events and traffic.

TRUMPET_SEEDS=1000 runs more seeds, and TRUMPET_SEEDS=517..517 runs one.
"""

import os
import random
import socket
from dataclasses import replace

import pytest

from reference.inventory import generate_attribute_events, generate_inventory
from reference.random_events import generate_events
from reference.random_fields import generate_field_events, generate_field_hosts
from reference.random_in_order import generate_in_order_host, generate_simple_events
from reference.random_slices import generate_slice_events
from reference.random_traffic import generate_hosts
from reference.replay_case import MismatchError, ReplayCase, shrink_case

EVENT_COUNT = 16


def get_seeds():
    first, _, last = os.environ.get("TRUMPET_SEEDS", "16").rpartition("..")
    return range(int(first or 1), int(last) + 1)


def generate_case(program, seed, generate=generate_events):
    rng = random.Random(f"{program} {seed}")
    hosts = generate_hosts(rng, 1 + seed % 8) if program == "tem" else generate_hosts(rng, 1, False)
    if program == "tpm":
        hosts = [replace(hosts[0], name=socket.gethostname())]
    return ReplayCase(program, tuple(generate(rng, EVENT_COUNT)), tuple(hosts))


def assert_agreement(case, tmp_path):
    if case.find_mismatch(tmp_path):
        minimal_case = shrink_case(case, tmp_path)
        mismatch = minimal_case.find_mismatch(tmp_path)
        command = " ".join(map(str, minimal_case.prepare_command(tmp_path)))
        pytest.fail(f"{mismatch}\n\n{minimal_case}\n\ncd {tmp_path} && {command}", pytrace=False)


@pytest.mark.parametrize("seed", get_seeds())
@pytest.mark.parametrize("program", ["tpm", "tem"])
def test_replay_agrees_with_the_evaluator(program, seed, tmp_path):
    assert_agreement(generate_case(program, seed), tmp_path)


@pytest.mark.parametrize("seed", get_seeds()[::3])
@pytest.mark.parametrize("program", ["tpm", "tem"])
def test_slices_agree_with_the_evaluator(program, seed, tmp_path):
    assert_agreement(generate_case(program, seed, generate_slice_events), tmp_path)


@pytest.mark.parametrize("seed", get_seeds())
def test_extended_fields_agree_with_the_evaluator(seed, tmp_path):
    rng, program = random.Random(f"fields {seed}"), ("tpm", "tem")[seed % 2]
    hosts = generate_field_hosts(
        rng, rng.randint(2, 5) if program == "tem" else 1, program == "tem"
    )
    if program == "tpm":
        hosts = [replace(hosts[0], name=socket.gethostname())]
    events = tuple(generate_field_events(rng, EVENT_COUNT))
    assert_agreement(ReplayCase(program, events, tuple(hosts)), tmp_path)


@pytest.mark.parametrize("seed", get_seeds()[::2])
@pytest.mark.parametrize("program", ["tpm", "tem"])
def test_attributes_agree_with_the_evaluator(program, seed, tmp_path):
    rng = random.Random(f"attributes {program} {seed}")
    events, inventory = generate_attribute_events(rng, EVENT_COUNT // 2), generate_inventory(rng)
    assert_agreement(
        replace(generate_case(program, seed), events=events, inventory=inventory), tmp_path
    )


@pytest.mark.parametrize("seed", get_seeds())
@pytest.mark.parametrize("part", range(3))
def test_in_order_packets_agree_with_the_evaluator(part, seed, tmp_path):
    rng = random.Random(f"steady {part} {seed}")
    host = generate_in_order_host(rng, socket.gethostname())
    assert_agreement(ReplayCase("tpm", tuple(generate_simple_events(rng)), (host,)), tmp_path)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda firings: firings[1:],
        lambda firings: [firings[0], *firings],
        lambda firings: firings[::-1],
        lambda firings: [firing | {"partial": True} for firing in firings],
        lambda firings: [firing | {"group": {"vlan": 1}} for firing in firings],
        lambda firings: [f | {"values": dict.fromkeys(f["values"], 0.3)} for f in firings],
    ],
    ids=["missing", "repeated", "out of order", "partial", "wrong group", "wrong value"],
)
def test_comparison_detects_a_wrong_result(corrupt, tmp_path):
    case = generate_case("tpm", 1)
    with pytest.raises(MismatchError):
        case.check(corrupt(case.run_replay(tmp_path)))
