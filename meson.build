project('trumpet', 'c',
  version: '0.1.0',
  license: 'BSD-3-Clause',
  meson_version: '>= 1.0',
  default_options: ['buildtype=release', 'warning_level=2'])

cc = meson.get_compiler('c')
# Clang builds the fuzzers.
min_versions = {'gcc': '16', 'clang': '22'}
if cc.get_id() not in min_versions or cc.version().version_compare('< ' + min_versions[cc.get_id()])
  error('Trumpet needs GCC 16 or Clang 22, but CC is @0@ @1@'.format(cc.get_id(), cc.version()))
endif

docs_directory = get_option('datadir') / 'doc/trumpet'
add_project_arguments(
  '-std=gnu23',  # which the option c_std of meson 1.0 lacks
  '-DTRUMPET_DOCS="@0@"'.format(get_option('prefix') / docs_directory),
  '-D_GNU_SOURCE',
  '-DTRUMPET_VERSION="@0@"'.format(meson.project_version()),
  '-Wshadow', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wformat=2', '-Wvla',
  language: 'c')
# Vectorising stores to adjacent fields makes the loads that follow stall on store forwarding.
add_project_arguments('-fno-tree-slp-vectorize', '-fno-math-errno', language: 'c')

# Fused multiply-add would break compensated summation.
add_project_arguments('-ffp-contract=off', language: 'c')

x86_simd = host_machine.cpu_family() == 'x86_64' and not get_option('portable')
if x86_simd
  # DPDK's -march would otherwise also tune the code, for processors of 2008.
  add_project_arguments('-DTRUMPET_X86_SIMD', '-mtune=generic', language: 'c')
endif

csv = cc.find_library('csv', has_headers: 'csv.h')
dpdk = dependency('libdpdk', include_type: 'system')
jansson = dependency('jansson')
jemalloc = get_option('b_sanitize') == 'none' ? dependency('jemalloc') : []
libm = cc.find_library('m')
pcap = dependency('libpcap')
sodium = dependency('libsodium')
threads = dependency('threads')

includes = include_directories('include', 'src')

subdir('src')
subdir('tpm')
subdir('tem')
subdir('tests')
subdir('bench')
subdir('examples')
subdir('packaging')
