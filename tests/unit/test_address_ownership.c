/* The addresses that tpm derives, on stacks of devices that not every kernel can build. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

/* These sources belong to tpm, not to a library. NOLINTBEGIN(bugprone-suspicious-include) */
#include "../../tpm/source/linux/guest_table.c"
#include "../../tpm/source/linux/netdev.c"
#include "../../tpm/source/linux/netlink.c"
#include "../../tpm/source/linux/ownership.c"
/* NOLINTEND(bugprone-suspicious-include) */

/* Device N has the address 10.0.0.N, and the guest behind it has 10.0.1.N. */
enum { ETH0 = 1, ETH1, BOND, VLAN, BRIDGE, TAP, DUMMY, VETH, OVS, ETH2, OVS_TUNNEL, OVS_TAP };
enum { DEVICE_COUNT = OVS_TAP };

#define BIT(ifindex) (1U << (ifindex))

static const struct netdev host[DEVICE_COUNT] = {
	{ETH0, .master = BOND},
	{ETH1, .master = BOND},
	{BOND, .kind = NETDEV_BOND},
	{VLAN, .master = BRIDGE, .lower = BOND, .kind = NETDEV_VLAN},
	{BRIDGE, .kind = NETDEV_BRIDGE},
	{TAP, .master = BRIDGE, .kind = NETDEV_TAP},
	{DUMMY, .kind = NETDEV_DUMMY},
	{VETH, .kind = NETDEV_VETH, .name = "cali1"},
	{OVS, .kind = NETDEV_OVS_INTERNAL},
	{ETH2, .master = NETDEV_OVS_DATAPATH},
	{OVS_TUNNEL, .master = NETDEV_OVS_DATAPATH, .kind = NETDEV_TUNNEL},
	{OVS_TAP, .master = NETDEV_OVS_DATAPATH, .kind = NETDEV_TAP},
};

static struct ip_address make_address(uint8_t subnet, uint8_t number)
{
	return ip_address_make((uint8_t[]){10, 0, subnet, number}, IPV4_ADDRESS_SIZE);
}

static void report_guest(struct ownership_facts *facts, uint32_t ifindex, uint8_t number,
			 enum guest_evidence evidence, uint64_t time_ns)
{
	guest_table_apply_report(&facts->guests, facts->devices,
				 &(struct guest_report){time_ns,
							ifindex,
							make_address(1, number),
							{2, (uint8_t)ifindex, number},
							.evidence = evidence});
}

static struct ownership_facts make_facts(uint32_t watched_mask, uint32_t default_ifindex)
{
	struct ownership_facts facts = {.forwards_ipv4 = true};
	struct netdev devices[DEVICE_COUNT];

	for (size_t i = 0; i < DEVICE_COUNT; i++) {
		devices[i] = host[i];
		devices[i].is_up = devices[i].has_carrier = true;
		devices[i].pattern_index =
			watched_mask & BIT(devices[i].ifindex) ? 0 : NETDEV_UNWATCHED;
	}
	facts.devices = netdev_table_build(devices, DEVICE_COUNT);
	for (const uint8_t *ifindex = (uint8_t[]){BRIDGE, DUMMY, OVS, 0}; *ifindex; ifindex++)
		assert_true(VECTOR_PUSH(
			&facts.addresses,
			(struct assigned_address){*ifindex, make_address(0, *ifindex)}));
	for (const uint8_t *ifindex = (uint8_t[]){TAP, VETH, OVS_TAP, 0}; *ifindex; ifindex++)
		report_guest(&facts, *ifindex, *ifindex, GUEST_ANNOUNCED, NS_PER_S);
	assert_true(VECTOR_PUSH(&facts.next_hops,
				(struct next_hop){default_ifindex, make_address(9, 1), true}));
	return facts;
}

/* Returns a bit for each address, by its last byte, and frees the facts. */
static uint32_t derive_and_free(struct ownership_facts facts)
{
	struct owned_addresses ownership = {0};
	uint32_t mask = 0;

	assert_int_equal(ownership_derive(&facts, &ownership), 0);
	for (size_t i = 0; i < ownership.addresses.count; i++)
		mask |= BIT(ownership.addresses.items[i].ip[3]);
	ownership_free(&ownership);
	guest_table_free(&facts.guests);
	VECTOR_FREE(&facts.addresses);
	VECTOR_FREE(&facts.next_hops);
	free((void *)facts.devices);
	return mask;
}

static void test_only_addresses_behind_watched_interfaces_are_owned(void **)
{
	enum { BRIDGED = BIT(BRIDGE) | BIT(TAP), ROUTED = BIT(DUMMY) | BIT(VETH) };
	static const struct {
		uint32_t watched_mask, default_ifindex, expected_mask;
	} cases[] = {
		{BIT(ETH0) | BIT(ETH1), BRIDGE, BRIDGED | ROUTED},
		{BIT(BOND), BRIDGE, BRIDGED | ROUTED},
		{BIT(VLAN), BRIDGE, BRIDGED | ROUTED},
		{BIT(ETH0), BRIDGE, 0},
		{BIT(BOND), OVS, BRIDGED},
		{BIT(BRIDGE), OVS, BIT(BRIDGE)}, /* it is not promiscuous */
		{BIT(ETH2), OVS, BIT(OVS) | BIT(OVS_TAP) | ROUTED},
		{BIT(TAP) | BIT(VETH) | BIT(DUMMY), BRIDGE, BIT(TAP) | BIT(VETH)},
		{BIT(VETH), VETH, BIT(DUMMY)}, /* a container's own interface */
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		assert_int_equal(derive_and_free(make_facts(cases[i].watched_mask,
							    cases[i].default_ifindex)),
				 cases[i].expected_mask);
}

static void test_veth_with_several_macs_behind_it_has_no_guests(void **)
{
	struct ownership_facts facts = make_facts(BIT(TAP) | BIT(VETH), BRIDGE);

	report_guest(&facts, VETH, 20, GUEST_SOURCE_ADDRESS, NS_PER_S);
	report_guest(&facts, TAP, 21, GUEST_SOURCE_ADDRESS, NS_PER_S);
	assert_int_equal(derive_and_free(facts), BIT(TAP) | BIT(21));
}

static void test_guest_expires_when_idle_unreachable_or_moved(void **)
{
	const uint32_t watched_mask = BIT(TAP) | BIT(VETH);
	const struct ip_address address = make_address(1, TAP);
	struct ownership_facts facts = make_facts(watched_mask, BRIDGE);

	report_guest(&facts, VETH, VETH, GUEST_SOURCE_ADDRESS, 100 * NS_PER_S);
	guest_table_expire(&facts.guests, facts.devices, 122 * NS_PER_S);
	assert_int_equal(derive_and_free(facts), BIT(VETH));

	facts = make_facts(watched_mask, BRIDGE);
	guest_table_remove_unreachable(&facts.guests, facts.devices, &address, BRIDGE,
				       3 * NS_PER_S);
	report_guest(&facts, TAP, TAP, GUEST_ANNOUNCED, 2 * NS_PER_S); /* it was still queued */
	assert_int_equal(derive_and_free(facts), BIT(VETH));

	facts = make_facts(watched_mask, BRIDGE);
	report_guest(&facts, VLAN, TAP, GUEST_ELSEWHERE, 5 * NS_PER_S);
	report_guest(&facts, VLAN, VETH, GUEST_ELSEWHERE, 5 * NS_PER_S); /* on another segment */
	guest_table_expire(&facts.guests, facts.devices, 5 * NS_PER_S);
	assert_int_equal(derive_and_free(facts), BIT(VETH));
}

static void test_guest_that_forges_addresses_leaves_capacity_for_others(void **)
{
	struct ownership_facts facts = make_facts(BIT(VETH), BRIDGE);

	for (uint32_t i = 0; i < 2 * MAX_GUESTS; i++)
		guest_table_apply_report(
			&facts.guests, facts.devices,
			&(struct guest_report){
				NS_PER_S, TAP,
				.address = make_address((uint8_t)(i >> 8), (uint8_t)i)});
	assert_int_equal(count_port_guests(&facts.guests, TAP), MAX_GUESTS_PER_PORT);
	assert_int_equal(derive_and_free(facts), BIT(VETH));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_only_addresses_behind_watched_interfaces_are_owned),
		cmocka_unit_test(test_veth_with_several_macs_behind_it_has_no_guests),
		cmocka_unit_test(test_guest_expires_when_idle_unreachable_or_moved),
		cmocka_unit_test(test_guest_that_forges_addresses_leaves_capacity_for_others),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
