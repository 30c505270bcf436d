#include "datapath/simd/simd_parser.h"

void simd_list_parsers(simd_parser_fn *parsers[MAX_SIMD_PARSERS + 1])
{
#ifdef TRUMPET_X86_SIMD
	/* The first processors with AVX-512 slow their clocks for it. Those with VBMI2 do not. */
	if (__builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("avx512bw") &&
	    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
		*parsers++ = simd_parse_avx512;
	if (__builtin_cpu_supports("avx2"))
		*parsers++ = simd_parse_avx2;
#endif
	*parsers = NULL;
}
