"""A QEMU guest that runs `tpm` on emulated NICs, with Debian's kernel, huge pages and vfio-pci.

The kernel and BusyBox are downloaded and unpacked under the build directory. Installing the kernel
would build an initramfs and update the boot loader.
"""

import json
import re
import shlex
import shutil
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

from support.programs import OPTIMISED_BUILD, TIMEOUT_SECONDS, run_command

MODULES = ["irqbypass", "vfio", "vfio_iommu_type1", "vfio_virqfd", "vfio-pci-core", "vfio-pci"]
DRIVERS = ["bus_pci", "bus_vdev", "mempool_ring", "net_e1000", "net_virtio", "net_vmxnet3"]
# Each is behind a root port of its own, and so in an IOMMU group of its own.
NICS = {"virtio-net-pci": "01:00.0", "e1000e": "02:00.0", "vmxnet3": "03:00.0"}
NIC_OPTIONS = {"virtio-net-pci": ",iommu_platform=on"}

# The second line shortens the boot, and skips a timer check that a slow guest can fail.
KERNEL_OPTIONS = (
    "console=ttyS0 quiet panic=-1 hugepages=96 intel_iommu=on "
    "mitigations=off cryptomgr.notests no_timer_check"
)

# The serial ports are the kernel's console, a shell, and tpm's standard output and error.
INIT = f"""#!/bin/busybox sh
set -e
/bin/busybox --install -s /bin
chmod 755 /
mkdir -p /proc /sys /dev /var/run
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
for module in {" ".join(MODULES)}; do insmod /modules/$module.ko; done
for address in {" ".join(NICS.values())}; do
    echo vfio-pci >/sys/bus/pci/devices/0000:$address/driver_override
    echo 0000:$address >/sys/bus/pci/drivers_probe
done
exec 3<>/dev/ttyS1 4>/dev/ttyS2 5>/dev/ttyS3
for fd in 3 4 5; do stty raw -echo <&$fd; done
echo ready >&3
set +e
while read -r command <&3; do eval "$command"; echo $? >&3; done
"""


def unpack_package(name):
    """Returns the directory that holds the package's files."""
    directory = OPTIMISED_BUILD / "integration" / name
    if not directory.exists():
        staging = directory.with_name(f"{name}.partial")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        run_command("apt-get", "download", name, cwd=staging)
        run_command("dpkg-deb", "--extract", *staging.glob("*.deb"), staging)
        staging.rename(directory)
    return directory


def unpack_kernel():
    dependencies = run_command("apt-cache", "depends", "linux-image-cloud-amd64").stdout
    return unpack_package(re.search(r"Depends: (linux-image-\S+)", dependencies)[1])


def build_initramfs(kernel, directory):
    tpm = OPTIMISED_BUILD / "tpm/tpm"
    library_directory = Path(
        run_command("pkg-config", "--variable=libdir", "libdpdk").stdout.strip()
    )
    drivers = [
        next(library_directory.glob(f"dpdk/pmds-*/librte_{name}.so.*.*")) for name in DRIVERS
    ]
    linked = re.findall(r"(/\S+) \(0x", run_command("ldd", tpm, *drivers).stdout)
    files = {Path(path).relative_to("/"): path for path in [*drivers, *linked]}
    files["bin/tpm"] = tpm
    files["bin/busybox"] = next(unpack_package("busybox-static").glob("**/bin/busybox"))
    files |= {f"modules/{name}.ko": next(kernel.glob(f"**/{name}.ko")) for name in MODULES}

    root = directory / "root"
    copies = {}
    for name, source in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        # A library with two names must stay one file, or it is loaded twice.
        if first_copy := copies.get(Path(source).resolve()):
            (root / name).hardlink_to(first_copy)
        else:
            copies[Path(source).resolve()] = shutil.copy(source, root / name)
    search_path = ":".join({str(Path(path).parent) for path in linked})
    (root / "init").write_text(
        INIT.replace("set -e", f"export LD_LIBRARY_PATH={search_path}; set -e")
    )
    (root / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    run_command(
        "cpio", "--create", "--format=newc", "-O", directory / "initramfs", input=names, cwd=root
    )
    return directory / "initramfs"


class VirtualMachine:
    """Has one NIC of each model, whose link ends in a Unix datagram socket in `link_sockets`."""

    def __init__(self, processes):
        self.directory = directory = processes.directory
        self.resources = ExitStack()
        kernel = unpack_kernel()
        self.stdout, self.stderr = directory / "guest.out", directory / "guest.err"
        shell, guest_shell = socket.socketpair()
        qmp, guest_qmp = socket.socketpair()
        command = f"""
            qemu-system-x86_64 -accel tcg -cpu Nehalem,+rdrand -m 512
            -nodefaults -display none -no-reboot
            -machine q35,sata=off -device intel-iommu,intremap=on,aw-bits=48
            -kernel {shlex.quote(str(next(kernel.glob("boot/vmlinuz-*"))))}
            -initrd {build_initramfs(kernel, directory)}
            -append '{KERNEL_OPTIONS}'
            -chardev socket,id=shell,fd={guest_shell.fileno()}
            -chardev socket,id=qmp,fd={guest_qmp.fileno()} -mon chardev=qmp,mode=control
            -serial file:/dev/stderr -serial chardev:shell
            -serial file:{self.stdout} -serial file:{self.stderr}
        """
        self.link_sockets = {}
        for slot, model in enumerate(NICS, 1):
            self.link_sockets[model] = self.resources.enter_context(
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            )
            self.link_sockets[model].bind(f"{directory}/{model}.host")
            command += f"""
                -netdev dgram,id={model}-cable,local.type=unix,local.path={directory}/{model},\
remote.type=unix,remote.path={directory}/{model}.host
                -device pcie-root-port,id=port{slot},slot={slot}
                -device {model},id={model},netdev={model}-cable,bus=port{slot},romfile=\
{NIC_OPTIONS.get(model, "")}
            """
        with guest_shell, guest_qmp:
            descriptors = [guest_shell.fileno(), guest_qmp.fileno()]
            self.process = processes.start(
                *shlex.split(command), pass_fds=descriptors, stdin=subprocess.DEVNULL
            )
        self.shell, self.qmp = (self.open_stream(end) for end in (shell, qmp))
        assert self.shell.readline() == "ready\n", self.process.stderr
        self.call_qemu("qmp_capabilities")

    def open_stream(self, connection):
        with connection:
            connection.settimeout(3 * TIMEOUT_SECONDS)
            return self.resources.enter_context(connection.makefile("rw"))

    def run(self, command):
        """Runs a shell command in the guest, and returns its exit status."""
        print(command, file=self.shell, flush=True)
        return int(self.shell.readline())

    def call_qemu(self, command, **arguments):
        print(json.dumps({"execute": command, "arguments": arguments}), file=self.qmp, flush=True)
        while "return" not in (reply := json.loads(self.qmp.readline())):
            assert "error" not in reply, reply

    def send_frames(self, model, frames, timeout=TIMEOUT_SECONDS):
        """Returns how many frames QEMU accepted. It blocks on a full virtio or e1000e ring."""
        self.link_sockets[model].settimeout(timeout)
        for count, frame in enumerate(frames):
            try:
                self.link_sockets[model].sendto(frame, f"{self.directory}/{model}")
            except TimeoutError:
                return count
        return len(frames)

    def close(self):
        self.resources.close()
