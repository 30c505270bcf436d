# cmocka programs for code that is outside the libraries of src/. None of them starts EAL.
foreach name, sources : {
  'test_bursts': ethdev_sources + burst_sources,
  'test_overflow': ethdev_sources,
  'test_rx_merge': files('../../tpm/source/rx_buffer.c'),
}
  test(name, executable(name, name + '.c', sources, dependencies: [internals, dpdk, cmocka],
                        include_directories: include_directories('../unit', '../../tpm/source'),
                        build_by_default: false))
endforeach
