app_sources += files(
  'dedup_table.c', 'fingerprint.c',
)
