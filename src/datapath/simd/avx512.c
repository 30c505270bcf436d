#include <immintrin.h>

#include "datapath/simd/simd_parser.h"

#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
#define SIMD_INLINE static TARGET ALWAYS_INLINE

enum { LANES = 8 };

typedef uint64_t vec __attribute__((vector_size(LANES * sizeof(uint64_t))));
typedef __mmask8 vmask;

SIMD_INLINE vec vec_load_pairs(const uint8_t *data)
{
	__m512i pairs = _mm512_castsi128_si512(_mm_loadu_si128((const void *)data));

	pairs = _mm512_inserti32x4(
		pairs, _mm_loadu_si128((const void *)(data + 2 * HEADER_COPY_BYTES)), 1);
	pairs = _mm512_inserti32x4(
		pairs, _mm_loadu_si128((const void *)(data + 4 * HEADER_COPY_BYTES)), 2);
	pairs = _mm512_inserti32x4(
		pairs, _mm_loadu_si128((const void *)(data + 6 * HEADER_COPY_BYTES)), 3);
	return (vec)pairs;
}

SIMD_INLINE vec vec_unpack_low(vec even, vec odd)
{
	return (vec)_mm512_unpacklo_epi64((__m512i)even, (__m512i)odd);
}

SIMD_INLINE vec vec_unpack_high(vec even, vec odd)
{
	return (vec)_mm512_unpackhi_epi64((__m512i)even, (__m512i)odd);
}

SIMD_INLINE vec vec_shuffle_pairs(vec words, uint64_t first, uint64_t second)
{
	return (vec)_mm512_shuffle_epi8(
		(__m512i)words,
		(__m512i)(vec){first, second, first, second, first, second, first, second});
}

SIMD_INLINE vec vec_mul_u32(vec a, vec b)
{
	return (vec)_mm512_mul_epu32((__m512i)a, (__m512i)b);
}

SIMD_INLINE vmask vec_equal(vec a, uint64_t b)
{
	return _mm512_cmpeq_epi64_mask((__m512i)a, _mm512_set1_epi64((long long)b));
}

SIMD_INLINE vmask vec_greater(vec a, vec b)
{
	return _mm512_cmpgt_epi64_mask((__m512i)a, (__m512i)b);
}

SIMD_INLINE vec vec_blend(vmask mask, vec if_set, vec if_clear)
{
	return (vec)_mm512_mask_blend_epi64(mask, (__m512i)if_clear, (__m512i)if_set);
}

SIMD_INLINE unsigned vmask_to_bits(vmask mask)
{
	return mask;
}

#include "datapath/simd/parse_burst.h"

TARGET uint64_t simd_parse_avx512(const struct flow_table *table, struct burst *burst,
				  struct rte_mbuf *const *mbufs)
{
	return parse_burst(table, burst, mbufs);
}
