# The eBPF program is compiled for no particular kernel, and embedded as an array.
bpf_clang = find_program('clang-22', 'clang')
bpf_includes = []
foreach name : ['asm/types.h', 'bpf/bpf_helpers.h']
  # Clang does not search the C compiler's directories for the target bpf.
  bpf_includes += ['-idirafter', run_command('sh', '-c',
    'name=$1; shift; echo "#include <$name>" | "$@" -M -xc - | tr " " "\\n" | sed -n "s,/$name$,,p"',
    'sh', name, cc.cmd_array(), check: true).stdout().strip()]
endforeach
bpf_object = custom_target('capture.bpf.o',
  input: 'capture.bpf.c', output: 'capture.bpf.o', depfile: 'capture.bpf.d',
  command: [bpf_clang, '--target=bpf' + (host_machine.endian() == 'big' ? 'eb' : 'el'),
            '-std=gnu23', '-mcpu=v3', '-O2', '-g', '-Wall', '-Wextra', '-Werror', bpf_includes,
            '-ffile-prefix-map=' + meson.project_build_root() + '=.',
            '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'])
bpf_array = custom_target('capture_object.c',
  input: bpf_object, output: 'capture_object.c', capture: true,
  command: [find_program('embed-file'), 'capture_object', '@INPUT@'])

interface_sources = files(
  'address_watcher.c', 'guest_detector.c', 'guest_table.c', 'iface_capture.c', 'interface.c', 'netdev.c',
  'netdev_watcher.c', 'netlink.c', 'nic_drops.c', 'options.c', 'ownership.c', 'ring_reader.c',
  'tracker.c', 'tracker_departure.c', 'workers.c',
)
tpm_sources += [interface_sources, bpf_array]
