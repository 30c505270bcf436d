library_sources += files(
  'auth_key.c', 'channel.c', 'cluster_view.c', 'handshake.c', 'owned_ranges.c', 'packet_vector.c',
  'recording.c', 'vector_stream.c',
)
