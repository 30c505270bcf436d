# Each directory adds its files to one of these lists.
library_sources = []  # libtrumpet
app_sources = []      # only for tpm, tem and the plugin
# The library reads mbufs through DPDK's headers and links none of its code.
library_link_deps = [libm, sodium, threads]
library_deps = [dpdk.partial_dependency(compile_args: true, includes: true)] + library_link_deps
app_deps = [csv, jansson, pcap]

# A directory includes only from those before it in this list. `./dev lint` checks that.
layers = [
  'util', 'packet', 'language', 'inventory', 'aggregate', 'plan', 'datapath', 'protocol', 'incident', 'host',
  'controller', 'monitor', 'app/output', 'app/cli', 'app/inventory', 'app/dedup', 'app/capture', 'app/export',
  'app/synthetic', 'app/ethdev', 'app/run', 'plugin',
]
foreach directory : layers
  subdir(directory)
endforeach

library_objects = static_library('trumpet-internal', library_sources,
  include_directories: includes, dependencies: library_deps,
  gnu_symbol_visibility: 'hidden', pic: true)
libtrumpet = shared_library('trumpet',
  link_whole: library_objects, dependencies: library_deps, version: meson.project_version(),
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'libtrumpet.map',
  link_depends: 'libtrumpet.map', install: true)
# One object whose inner symbols are local, so that they cannot clash with a program's own.
custom_target('libtrumpet.a', input: library_objects, output: 'libtrumpet.a',
  command: [find_program('../packaging/static-library'), '@INPUT@', '@OUTPUT@',
            find_program('objcopy'), find_program('ar'), cc.cmd_array()],
  install: true, install_dir: get_option('libdir'))
controller_objects = static_library('trumpet-controller', controller_sources,
  include_directories: includes, dependencies: library_deps,
  gnu_symbol_visibility: 'hidden', pic: true)
app_objects = static_library('trumpet-app', app_sources,
  include_directories: includes, dependencies: library_deps + app_deps,
  gnu_symbol_visibility: 'hidden', pic: true)

# Everything under src/, for the programs, tests and benchmarks.
internals = declare_dependency(include_directories: includes,
  link_with: [app_objects, controller_objects, library_objects], dependencies: library_deps + app_deps)

shared_module('trumpet-dpdk', plugin_sources, dependencies: [internals, dpdk],
  gnu_symbol_visibility: 'hidden', install: true,
  link_args: ['-Wl,--version-script=' + meson.current_source_dir() / 'plugin/plugin.map', '-Wl,-z,nodelete'])
