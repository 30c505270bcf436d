# Loaded with LD_PRELOAD into programs that have their own copy of the sanitizers' runtime, or none.
shared_module('fake-nic', 'fake_nic.c', include_directories: includes,
              dependencies: [dpdk, threads], override_options: ['b_sanitize=none'])
