library_sources += files(
  'arena.c', 'buffer.c', 'counter_ids.c', 'endpoint.c', 'error.c', 'gap.c', 'log.c', 'hash.c', 'map.c', 'number.c',
  'pages.c', 'symbol.c', 'thread.c', 'time_set.c', 'vector.c',
)
