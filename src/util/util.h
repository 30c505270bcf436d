/* Time units, compiler attributes, integer helpers and error reporting, for every directory. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include <trumpet/trumpet.h>

#undef NS_PER_S /* DPDK's is an int, which overflows */
#define NS_PER_US UINT64_C(1000)
#define NS_PER_MS UINT64_C(1000000)
#define NS_PER_S UINT64_C(1000000000)

/* Later than any real time (the year 2262), with room to add any duration. */
constexpr uint64_t NEVER = INT64_MAX;

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b))) /* -1, 0 or 1, for qsort */
#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
/* The function is compiled a second time, for AVX2 and BMI. The loader selects the version. */
#if defined(TRUMPET_X86_SIMD) && !defined(__clang__)
#define CLONED __attribute__((noinline, target_clones("arch=x86-64-v3", "default")))
#else
#define CLONED NOINLINE
#endif
#define PRINTF_LIKE(text, first) __attribute__((format(printf, text, first)))

/* Calls `function` with the address of the variable when that goes out of scope. */
#define CLEANUP(function) __attribute__((cleanup(function)))

enum { CACHE_LINE = 64 };

/* Aligned to 8 bytes, so that it can sit anywhere a uint64_t can. */
typedef unsigned __int128 u128 __attribute__((aligned(8)));

/* The empty statement is a side effect, without which GCC deletes functions that only prefetch. */
static ALWAYS_INLINE void prefetch(const void *address)
{
	__builtin_prefetch(address);
	__asm__ volatile("");
}

static ALWAYS_INLINE void prefetch_bytes(const void *start, size_t size)
{
	for (size_t offset = 0; offset < size - 1; offset += CACHE_LINE)
		prefetch((const void *)((uintptr_t)start + offset));
	prefetch((const void *)((uintptr_t)start + size - 1));
}

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
	return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b)
{
	return a > b ? a : b;
}

static inline uint64_t gcd_u64(uint64_t a, uint64_t b)
{
	return b ? gcd_u64(b, a % b) : a;
}

static inline uint64_t round_down(uint64_t value, uint64_t step)
{
	return value - value % step;
}

/* The first multiple of `step` after `value`. */
static inline uint64_t next_multiple(uint64_t value, uint64_t step)
{
	return round_down(value, step) + step;
}

/* a - b, or 0 if b is greater. */
static inline uint64_t sub_saturate_u64(uint64_t a, uint64_t b)
{
	return a > b ? a - b : 0;
}

/* Formats a message into `error`, which may be NULL, and returns -code. */
int error_set(struct trumpet_error *error, int code, const char *format, ...) PRINTF_LIKE(3, 4);
int error_no_memory(struct trumpet_error *error);
/* Unless `rc` is 0, prepends the formatted context and ": " to the message. Returns `rc`. */
int error_add_context(struct trumpet_error *error, int rc, const char *format, ...)
	PRINTF_LIKE(3, 4);
