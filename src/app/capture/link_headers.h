/*
 * Link types whose headers say where a frame was captured: Linux cooked, NFLOG, PKTAP, PPI, ERF and
 * IP over InfiniBand. All but the first only wrap another link type, so they are removed here, and
 * neither the filter nor the parser has to know them.
 *
 * No input causes a read outside the captured bytes.
 */
#pragma once

#include "app/capture/interface_names.h"
#include "app/dedup/dedup_table.h"

/* What the filter needs to know of a frame's link layer. */
struct link_type {
	uint16_t number; /* a LINKTYPE_ value */
	bool is_swapped; /* the file's byte order is not this machine's */
};

enum { LINKTYPE_ERF = 197 };
enum { ERF_HEADER_SIZE = 16, ERF_TYPE = 8, ERF_RECORD_SIZE = 10, ERF_TYPE_MASK = 0x7f };

/* Returns the parser's link for a LINKTYPE_ value, or TRUMPET_LINK_OTHER. */
enum trumpet_link link_type_get_link(uint16_t number);
/* Whether its frames need link_headers_read. */
bool link_type_has_metadata(uint16_t number);
/* Whether an ERF record of this type holds a frame that can be measured, metadata or padding. */
bool is_known_erf_type(uint8_t type);

/*
 * Adds the recorded interface and direction to `frame` and `point`, and leaves in `frame` and
 * `type` what a wrapper holds. Returns false for a record that is no frame, such as ERF's padding.
 */
bool link_headers_read(struct trumpet_frame *frame, struct link_type *type,
		       struct observation_point *point, struct interface_names *names);
