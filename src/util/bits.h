/* Masks of 64 bits. */
#pragma once

#include "util/util.h"

/* `count` is at most 64. */
static ALWAYS_INLINE uint64_t low_bits(uint32_t count)
{
	return count ? UINT64_MAX >> (64 - count) : 0;
}

/* Iterates with `i` as the index of each set bit of a 64-bit mask, from the lowest. */
/* NOLINTBEGIN(bugprone-macro-parentheses): a declared name cannot have them. */
#define FOR_EACH_BIT(i, mask)                                                                   \
	for (uint64_t left_ = (mask), i; left_ && (i = (unsigned)__builtin_ctzll(left_), true); \
	     left_ &= left_ - 1)
/* NOLINTEND(bugprone-macro-parentheses) */
