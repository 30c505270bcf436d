/*
 * SIMD versions of packet_parse, flow_id_from_packet and flow_table_get_home, with one frame per
 * 64-bit lane. They keep no state and run on the core's thread.
 *
 * parse_burst.h has the logic, and each instruction set has a file that supplies its primitives.
 */
#pragma once

#include "datapath/burst.h"

struct rte_mbuf;

/*
 * Parses the frames that burst->simd_scope allows, prefetches their flows, and returns their mask.
 * With `mbufs` it first loads `data` and `sizes` from them, and returns 0 if any is chained,
 * offloaded or VLAN-stripped, or has burst->mbuf_flag. It clears mbuf_flag once it has set that in
 * all of them.
 */
typedef uint64_t simd_parser_fn(const struct flow_table *table, struct burst *burst,
				struct rte_mbuf *const *mbufs);

simd_parser_fn simd_parse_avx2, simd_parse_avx512;

enum { MAX_SIMD_PARSERS = 2 };

/* Lists the parsers that this CPU supports, fastest first, followed by NULL. */
void simd_list_parsers(simd_parser_fn *parsers[MAX_SIMD_PARSERS + 1]);
