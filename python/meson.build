# `pip install` runs this build. It compiles libtrumpet's decoder alone, which needs no DPDK.
project('trumpet', 'c', meson_version: '>= 1.2')

python = import('python').find_installation(pure: false)
package_directory = python.get_install_dir() / 'trumpet'

shared_library('decoder',
  '../src/protocol/packet_vector.c', '../src/protocol/vector_stream.c', '../src/util/error.c',
  include_directories: ['../include', '../src'],
  c_args: ['-std=gnu23', '-D_GNU_SOURCE'] + (host_machine.cpu_family() == 'x86_64' ? ['-DTRUMPET_X86_SIMD'] : []),
  gnu_symbol_visibility: 'hidden',
  install: true, install_dir: package_directory)
install_subdir('trumpet', install_dir: python.get_install_dir(), install_tag: 'python-runtime',
  exclude_directories: ['__pycache__', 'applications/__pycache__'])
