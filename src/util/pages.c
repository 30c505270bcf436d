#include "util/pages.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { SMALL_PAGE_BYTES = 4096, HUGE_PAGE_BYTES = 2 << 20, MAX_MALLOC_BYTES = 255 << 10 };

void *pages_map(size_t size, enum paging paging)
{
	char *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (pages == MAP_FAILED)
		return NULL;
	madvise(pages, size, paging == PAGES_SMALL ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
	for (size_t offset = 0; paging == PAGES_RESIDENT && offset < size;
	     offset += SMALL_PAGE_BYTES)
		((volatile char *)pages)[offset] = 0;
	return pages;
}

void pages_unmap(void *pages, size_t size)
{
	if (pages)
		munmap(pages, size);
}

void *pages_remap(void *pages, size_t old_size, size_t *size)
{
	*size = next_multiple(*size - 1, HUGE_PAGE_BYTES);
	if (!pages)
		return pages_map(*size, PAGES_HUGE);
	pages = mremap(pages, old_size, *size, MREMAP_MAYMOVE);
	return pages == MAP_FAILED ? NULL : pages;
}

void *pages_alloc(size_t *size)
{
	if (*size <= MAX_MALLOC_BYTES)
		return malloc(*size);
	*size = next_multiple(*size - 1, HUGE_PAGE_BYTES);

	void *block = aligned_alloc(HUGE_PAGE_BYTES, *size);

	if (block)
		madvise(block, *size, MADV_HUGEPAGE);
	return block;
}
