"""Real programs that GCC builds, each through its own build system, from Debian's sources.

    python -m tools.programs.own_builds NAME BINARY

Run so, it gives a binary real work, and exits with 0 if the results are right.
"""

import lzma
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

_HERE = Path(__file__).absolute().parent
_LIBRARIES = {
    "gateway": {"ZLIB": "zlib", "YAML": "libyaml", "HTTP": "http-parser", "LZ4": "lz4"},
    "camera": {"STB": "libstb"},
    "panel": {"EXPAT": "expat"},
    "logger": {"CJSON": "cjson", "HTTP": "http-parser", "CSV": "libcsv"},
}
_U_BOOT = ("make", "CROSS_COMPILE=arm-none-eabi-")
# A board with a small flash would do without these.
_U_BOOT_WITHOUT = (
    *("EFI_LOADER", "NET", "USB", "PCI", "SCSI", "NVME_PCI", "AHCI", "SCSI_AHCI", "DM_SCSI", "TPM"),
    *(
        "FIT",
        "CMD_NVME",
        "NVME",
        "CMD_PCI",
        "CMD_SCSI",
        "CMD_USB",
        "VIRTIO_NET",
        "VIRTIO_PCI",
        "E1000",
        "DFU",
        "CMD_DFU",
        "DFU_TFTP",
        "DISTRO_DEFAULTS",
        "BOOTSTD",
        "CMD_TPM",
        "TPM_V2",
    ),
)
_QEMU = ("-display", "none", "-nic", "none", "-monitor", "none")


@dataclass(frozen=True)
class OwnBuild:
    """Its commands run in `folder`."""

    folder: Path
    build: tuple[str, ...]
    clean: tuple[str, ...]
    program: str
    elf: str


NAMES = (
    *("cortex-m4", "cortex-m4-lto", "rv32-lto", "camera-lto", "panel-lto", "logger-lto"),
    *("xz", "u-boot"),
)
"""The first three are the gateway."""


def prepare(name: str, work: Path) -> OwnBuild:
    """Fetches and configures the program in `work/NAME`, unless that has been done."""
    from tools.programs.debian import source_of
    from tools.programs.recipes import run

    folder, jobs = work / name, f"-j{os.cpu_count()}"
    is_new = not (folder / ".configured").exists()
    folder.mkdir(parents=True, exist_ok=True)
    if name == "u-boot":
        make = (*_U_BOOT, "-C", str(source_of("u-boot", work)), f"O={folder}")
        if is_new:
            run([*make, "qemu_arm_defconfig"])
            with (folder / ".config").open("a") as config:
                config.write("CONFIG_SYS_THUMB_BUILD=y\n")
                config.writelines(f"# CONFIG_{part} is not set\n" for part in _U_BOOT_WITHOUT)
            run([*make, "olddefconfig"])
        own = OwnBuild(
            folder, (*make, jobs, "u-boot.bin"), (*make, "clean"), "u-boot.bin", "u-boot"
        )
    elif name == "xz":
        if is_new:
            source = source_of("xz-utils", work)
            run(["autoreconf", "--force", "--install"], folder=source)
            off = ("shared", "nls", "doc", "scripts", "xzdec", "lzmadec", "lzmainfo")
            flags = "CFLAGS=-Os -ffunction-sections -fdata-sections", "LDFLAGS=-Wl,--gc-sections"
            run([source / "configure", *(f"--disable-{p}" for p in off), *flags], folder=folder)
        own = OwnBuild(folder, ("make", jobs), ("make", "clean"), "src/xz/xz", "src/xz/xz")
    else:
        shutil.copytree(_HERE / "gateway", folder, dirs_exist_ok=True)
        shutil.copytree(_HERE / "firmware", folder, dirs_exist_ok=True)
        (folder / "board.ld").rename(folder / "cortex-m4.ld")
        (folder / "startup.c").rename(folder / "cortex-m4.c")
        first = name.removesuffix("-lto")
        firmware, board = (first, "cortex-m4") if first in _LIBRARIES else ("gateway", first)
        lines = [f"{key} = {source_of(each, work)}\n" for key, each in _LIBRARIES[firmware].items()]
        lines += f"FIRMWARE = {firmware}\n", f"BOARD = {board}\n"
        lines += ["LTO = -flto\n"] if name.endswith("-lto") else []
        (folder / "board.mk").write_text("".join(lines))
        own = OwnBuild(folder, ("make", jobs), ("make", "clean"), "app.bin", "app.elf")
    (folder / ".configured").touch()
    return own


def works(name: str, binary: str) -> bool:
    if name == "xz":
        text = b"".join(b"%d squared is %d\n" % (n, n * n) for n in range(20000))
        packed = _output(binary, "-c", "--x86", "--lzma2", given=text)
        return lzma.decompress(packed) == text == _output(binary, "-dc", given=packed)
    if name == "u-boot":
        # The first keys stop the autoboot, and the serial port may lose a few more.
        typed = b"\n" * 40 + b"mw.b 44000000 61 3; crc32 44000000 3; poweroff\n"
        board = ("-M", "virt", *_QEMU, "-serial", "stdio", "-bios", binary)
        return b"==> f007732d" in _output("qemu-system-arm", *board, given=typed)
    return not _output(*emulator_of(name), binary)


def emulator_of(name: str) -> list[str]:
    """The start of a command that runs a firmware."""
    if name.startswith("rv32"):
        return ["qemu-system-riscv32", "-M", "virt", *_QEMU, "-bios"]
    return ["qemu-system-arm", "-M", "mps2-an386", *_QEMU, "-semihosting", "-kernel"]


def _output(*argv: str, given: bytes = b"") -> bytes:
    return subprocess.run(argv, input=given, stdout=subprocess.PIPE, check=True, timeout=60).stdout


if __name__ == "__main__":
    sys.exit(0 if works(sys.argv[1], os.path.abspath(sys.argv[2])) else "The results are wrong.")
