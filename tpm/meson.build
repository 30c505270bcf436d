tpm_sources = files(
  'doctor.c',
  'flow_listing.c',
  'flows.c',
  'main.c',
  'profile.c',
  'replay.c',
  'run.c',
  'source/dpdk.c', 'source/eal.c', 'source/rx_stream.c', 'source/poller.c', 'source/port.c',
  'source/rx_buffer.c', 'source/source.c', 'source/supervisor.c',
) + ethdev_sources
subdir('source/linux')
libbpf = dependency('libbpf', version: '>= 1.0')
libmnl = dependency('libmnl')
tpm = executable('tpm', tpm_sources, dependencies: [internals, dpdk, jemalloc, libbpf, libmnl], install: true)
