# These call DPDK, so only the plugin and tpm link them.
ethdev_sources = files(
  'driver.c', 'health.c', 'overflow.c',
)
