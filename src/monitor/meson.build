library_sources += files(
  'machine_addresses.c', 'monitor.c', 'resolver.c', 'uplink_socket.c',
)
library_sources += files('vector_callback.c')
