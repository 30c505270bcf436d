app_sources += files(
  'benchmark.c', 'frame.c', 'matching_key.c', 'traffic.c',
)
