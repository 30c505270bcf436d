app_sources += files(
  'capture.c', 'decompress.c', 'erf.c', 'filter.c', 'input.c', 'interface_names.c', 'link_headers.c', 'pcap.c',
  'pcapng.c', 'reader.c',
)
# zlib is only for crc32.
app_deps += [dependency('libarchive'), dependency('zlib')]
