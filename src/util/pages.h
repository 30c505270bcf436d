/* Large zeroed regions from mmap, and heap blocks on huge pages. Any thread may call these. */
#pragma once

#include "util/util.h"

enum paging {
	PAGES_SMALL,	/* 4 KiB pages, faulted in on first access */
	PAGES_HUGE,	/* transparent huge pages, faulted in on first access */
	PAGES_RESIDENT, /* huge pages, faulted in now so that no access enters the kernel */
};

/* NULL when memory runs out. */
void *pages_map(size_t size, enum paging paging);
void pages_unmap(void *pages, size_t size);
/*
 * Like realloc, for a region of PAGES_HUGE or NULL. The kernel moves the pages, so none is copied
 * or faulted in again. Rounds *size up to whole huge pages.
 */
void *pages_remap(void *pages, size_t old_size, size_t *size);

/*
 * Like malloc, for randomly accessed memory. A block that is large enough to thrash the TLB is put
 * on huge pages, and *size is rounded up to fill them. Release it with free.
 */
void *pages_alloc(size_t *size);
