"""Real executables from Debian's sources, built for size with CMake in one of three kinds."""

import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tools.programs.debian import source_of

TOOLS = Path(__file__).absolute().parent
KINDS = {"plain": [], "thin": ["-flto=thin"], "full": ["-flto"]}
SECTIONS = ["-DNDEBUG", "-w", "-ffunction-sections", "-fdata-sections"]
CORTEX_M4F = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
_GCC = ["arm-none-eabi-g++", *CORTEX_M4F, "--specs=nano.specs"]
LEAN = ["-fno-asynchronous-unwind-tables", "-fno-unwind-tables", "-fomit-frame-pointer"]
_LEAN_LINK = ["-Wl,-z,pack-relative-relocs", "-Wl,--sort-section=alignment"]
_BARE_CXX = ["-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics"]


@dataclass(frozen=True)
class Recipe:
    """Paths start with the name of a source package, or with `tools`, and may be patterns."""

    language: str
    sources: Sequence[str]
    without: Sequence[str] = ()
    includes: Sequence[str] = ()
    flags: Sequence[str] = ()
    libraries: Sequence[str] = ()
    configure: Sequence[Sequence[str]] = ()
    """Commands that generate sources, run once in the first of `includes`."""
    unused: Sequence[str] = ()
    """What it doesn't use of `exceptions` and `rtti`."""


PROGRAMS = {
    "ninja": Recipe(
        "C++",
        ["ninja-build/src/*.cc"],
        ["*test.cc", "*bench.cc", "*win32.cc", "*.in.cc", "browse.cc"],
        unused=["exceptions", "rtti"],
    ),
    "yaml-cpp": Recipe(
        "C++", ["yaml-cpp/src/*.cpp", "yaml-cpp/util/parse.cpp"], includes=["yaml-cpp/include"]
    ),
    "lua": Recipe(
        "C", ["lua5.4/src/*.c"], ["luac.c"], flags=["-DLUA_USE_POSIX"], libraries=["-lm"]
    ),
    "bzip2": Recipe(
        "C", ["bzip2/*.c"], ["bzip2recover.c", "dlltest.c", "mk251.c", "spewG.c", "unzcrash.c"]
    ),
    "firmware": Recipe(
        "firmware",
        [
            *("tools/firmware/startup.c", "tools/firmware/main.cpp", "tinyxml2/tinyxml2.cpp"),
            *("double-conversion/double-conversion/*.cc", "cjson/cJSON.c", "lz4/lib/lz4.c"),
        ],
        ["string-to-double.cc"],  # It would bring in all of libstdc++'s locales.
        includes=["tinyxml2", "double-conversion", "cjson", "lz4/lib"],
    ),
    "jsoncpp": Recipe(
        "C++",
        ["libjsoncpp/src/lib_json/*.cpp", "libjsoncpp/src/jsontestrunner/main.cpp"],
        includes=["libjsoncpp/include"],
    ),
    "mujs": Recipe("C", ["mujs/*.c"], ["one.c", "pp.c"], libraries=["-lm"]),
    "cpptoml": Recipe("C++", ["cpptoml/examples/parse_stdin.cpp"], includes=["cpptoml/include"]),
    "lzip": Recipe("C++", ["lzip/*.cc"], flags=['-DPROGVERSION="1"'], unused=["rtti"]),
    "gperf": Recipe(
        "C++",
        ["gperf/src/*.cc", "gperf/lib/*.cc"],
        includes=["gperf", "gperf/src", "gperf/lib"],
        flags=["-Dregister="],
        configure=[["./configure"]],
        unused=["exceptions", "rtti"],
    ),
    "endpoint": Recipe(
        "firmware",
        [
            *("tools/firmware/startup.c", "tools/firmware/endpoint.cpp"),
            *("pugixml/src/pugixml.cpp", "http-parser/http_parser.c"),
        ],
        includes=["pugixml/src", "http-parser"],
        flags=["-DPUGIXML_NO_STL", "-DPUGIXML_NO_EXCEPTIONS"],
    ),
    "camera": Recipe(
        "firmware", ["tools/firmware/startup.c", "tools/firmware/camera.c"], includes=["libstb"]
    ),
    "panel": Recipe(
        "firmware",
        ["tools/firmware/startup.c", "tools/firmware/panel.c", "expat/expat/lib/xml*.c"],
        ["xmltok_*.c"],
        includes=["expat/expat/lib", "tools/firmware"],
    ),
    "vim": Recipe(
        "C",
        [
            *("vim/src/*.c", "vim/src/auto/pathdef.c", "vim/src/xdiff/*.c"),
            "vim/src/libvterm/src/*.c",
        ],
        [
            *("gui.c", "gui_[bgmpw]*", "gui_x[1m]*", "if_[lmprt]*", "os_[amqvw]*", "*_test.c"),
            *("dlldata.c", "dosinst.c", "iscygpty.c", "nbdebug.c", "termlib.c", "uninstall.c"),
            *("vimrun.c", "winclip.c", "xpm_w32.c", "regexp_*.c", "create_nvcmdidxs.c"),
        ],
        includes=["vim/src", "vim/src/proto", "vim/src/libvterm/include"],
        flags=["-DHAVE_CONFIG_H", "-DINLINE="],
        libraries=["-lm", "-ltinfo"],
        configure=[
            [
                *("./configure", "--with-features=huge", "--enable-gui=no", "--without-x"),
                *(
                    f"--disable-{part}"
                    for part in ("selinux", "acl", "gpm", "canberra", "libsodium")
                ),
            ],
            ["make", "auto/osdef.h", "auto/pathdef.c"],
        ],
    ),
}


def build(
    name: str,
    kind: str,
    work: Path,
    clang: str,
    folder: Path,
    policy: Path | None = None,
    lean: bool = False,
    level: str = "",
) -> Path:
    """Builds the program from clean in `folder`, through the launcher if there is a policy.

    `clang` may be a GCC, which builds at `-Os`, unless `level` is another. A lean build has every
    rung of the ladder that costs this program nothing.
    """
    recipe = PROGRAMS[name]
    flags, link_flags, libraries = _flags(recipe, clang)
    flags += [*SECTIONS, *KINDS[kind], *recipe.flags, *level.split()]
    if lean:
        flags += [*LEAN, *(f"-fno-{name}" for name in recipe.unused)]
        link_flags += ["-Wl,-O2", _LEAN_LINK[recipe.language == "firmware"]]
    project = work / "projects" / name
    project.mkdir(parents=True, exist_ok=True)
    # Debian's Lua includes a header that its packaging writes.
    (project / "lua5.4-deb-multiarch.h").write_text('#define DEB_HOST_MULTIARCH "any"\n')
    if not (project / "CMakeLists.txt").exists():
        for command in recipe.configure:
            run(command, folder=_find(recipe.includes[0], work)[0])
    sources = [
        path
        for pattern in recipe.sources
        for path in _find(pattern, work)
        if not any(map(path.match, recipe.without))
    ]
    includes = [project, *(_find(include, work)[0] for include in recipe.includes)]
    (project / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(program C CXX)\n"
        f"add_executable(program {_listed(sources)})\n"
        f"target_include_directories(program PRIVATE {_listed(includes)})\n"
        "target_link_libraries(program ${LIBRARIES})\n"
    )
    is_gcc = clang.endswith("gcc")
    settings = {
        "CMAKE_C_COMPILER": clang,
        "CMAKE_CXX_COMPILER": clang.replace(*(("gcc", "g++") if is_gcc else ("clang", "clang++"))),
        "CMAKE_C_FLAGS": shlex.join(flags),
        "CMAKE_CXX_FLAGS": shlex.join(flags + _BARE_CXX * (recipe.language == "firmware")),
        "CMAKE_EXE_LINKER_FLAGS": shlex.join(link_flags),
        "CMAKE_TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        "LIBRARIES": ";".join([*recipe.libraries, *libraries]),
    }
    if recipe.language == "firmware":
        settings["CMAKE_SYSTEM_NAME"] = "Generic"
    for step in ("COMPILER", "LINKER") if policy else ():
        for language in ("C", "CXX"):
            settings[f"CMAKE_{language}_{step}_LAUNCHER"] = str(program_path("mlcompopt-cc"))
    environment = {**os.environ, "MLCOMPOPT_POLICY": str(policy or "none")}
    defines = [f"-D{key}={value}" for key, value in settings.items()]
    run(["cmake", "-GNinja", "-S", project, "-B", folder, *defines], environment)
    run(["cmake", "--build", folder, "--clean-first", "-j", str(os.cpu_count())], environment)
    return folder / "program"


def compiler_of(name: str, is_gcc: bool, clang: str) -> str:
    gcc = "arm-none-eabi-gcc" if PROGRAMS[name].language == "firmware" else "gcc"
    return gcc if is_gcc else clang


def _flags(recipe: Recipe, clang: str) -> tuple[list[str], list[str], list[str]]:
    """The flags for compiles and links, those for links alone, and the libraries."""
    lld = ["-fuse-ld=lld", "-Wl,--gc-sections", "-Wl,--icf=all"]
    if recipe.language != "firmware":
        return (["-Os"], ["-Wl,--gc-sections"], []) if clang.endswith("gcc") else (["-Oz"], lld, [])
    script = f"-T{TOOLS / 'firmware/board.ld'}"
    if clang.endswith("gcc"):
        specs = ["--specs=nano.specs", "--specs=nosys.specs", "-nostartfiles"]
        return ["-Os", *CORTEX_M4F, specs[0]], [script, *specs[1:], "-Wl,--gc-sections"], []
    names = ("stdc++_nano", "m", "c_nano", "nosys", "gcc")
    libraries = [run([*_GCC, f"-print-file-name=lib{name}.a"]).strip() for name in names]
    return cortex_flags(), [*lld, "-nostdlib", script, "-Wl,--target2=rel"], libraries


def cortex_flags() -> list[str]:
    """Clang's flags for a Cortex-M4F, with the headers of GCC's newlib-nano and libstdc++."""
    search = run([*_GCC, "-E", "-v", "-xc++", os.devnull]).partition("<...> search starts here:")[2]
    headers = [Path(word).resolve() for word in search.partition("End of")[0].split()]
    flags = ["-Oz", "--target=arm-none-eabi", *CORTEX_M4F, "-fshort-enums", "-nostdlibinc"]
    return flags + [f"-isystem{folder}" for folder in headers if "gcc" not in folder.parts]


def _find(pattern: str, work: Path) -> list[Path]:
    package, _, rest = pattern.partition("/")
    root = TOOLS if package == "tools" else source_of(package, work)
    return sorted(root.glob(rest)) if rest else [root]


def _listed(paths: Sequence[Path]) -> str:
    return " ".join(f"[==[{path}]==]" for path in paths)


def program_path(name: str) -> Path:
    """One of mlcompopt's programs, beside the Python that runs this."""
    return Path(sys.executable).with_name(name)


def run(
    argv: Sequence[object], environment: Mapping[str, str] | None = None, folder: Path | None = None
) -> str:
    """Returns all output, or ends the benchmark with it."""
    words = list(map(str, argv))
    done = subprocess.run(
        words,
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{shlex.join(words)} failed:\n{done.stdout[-4000:]}")
    return done.stdout
