#include <immintrin.h>

#include "datapath/simd/simd_parser.h"

#define TARGET __attribute__((target("avx2")))
#define SIMD_INLINE static TARGET ALWAYS_INLINE

enum { LANES = 4 };

typedef uint64_t vec __attribute__((vector_size(LANES * sizeof(uint64_t))));
typedef int64_t vmask __attribute__((vector_size(sizeof(vec))));

SIMD_INLINE vec vec_load_pairs(const uint8_t *data)
{
	return (vec)_mm256_loadu2_m128i((const void *)(data + 2 * HEADER_COPY_BYTES),
					(const void *)data);
}

SIMD_INLINE vec vec_unpack_low(vec even, vec odd)
{
	return (vec)_mm256_unpacklo_epi64((__m256i)even, (__m256i)odd);
}

SIMD_INLINE vec vec_unpack_high(vec even, vec odd)
{
	return (vec)_mm256_unpackhi_epi64((__m256i)even, (__m256i)odd);
}

SIMD_INLINE vec vec_shuffle_pairs(vec words, uint64_t first, uint64_t second)
{
	return (vec)_mm256_shuffle_epi8((__m256i)words,
					(__m256i)(vec){first, second, first, second});
}

SIMD_INLINE vec vec_mul_u32(vec a, vec b)
{
	return (vec)_mm256_mul_epu32((__m256i)a, (__m256i)b);
}

SIMD_INLINE vmask vec_equal(vec a, uint64_t b)
{
	return a == b;
}

SIMD_INLINE vmask vec_greater(vec a, vec b)
{
	return (vmask)a > (vmask)b;
}

SIMD_INLINE vec vec_blend(vmask mask, vec if_set, vec if_clear)
{
	return (vec)_mm256_blendv_pd((__m256d)if_clear, (__m256d)if_set, (__m256d)mask);
}

SIMD_INLINE unsigned vmask_to_bits(vmask mask)
{
	return _mm256_movemask_pd((__m256d)mask);
}

#include "datapath/simd/parse_burst.h"

TARGET uint64_t simd_parse_avx2(const struct flow_table *table, struct burst *burst,
				struct rte_mbuf *const *mbufs)
{
	return parse_burst(table, burst, mbufs);
}
