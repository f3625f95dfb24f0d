"""How a policy changes GCC's commands. Trials, the launcher and the exports all take it from here.

The program's options are plain flags. What is meant for single sources is in a small shell script,
which the driver's `-wrapper` puts in front of the compiler proper. So one set of flags serves all
sources, and a command with several sources too.

GCC has no flag for a single callee. The script has it read the source through `#include`, followed
by a declaration that adds `noinline` or `always_inline`.
"""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence

from mlcompopt.toolchains.tuning import Tuning, named

DROPPED = "the policy's answers no longer fit this source, so it is compiled without them"
NOISE = rb".*disable pass [a-z]+-[a-z0-9_]+ for function.*"
"""A line that GCC prints for each pass that a function goes without."""
QUIETLY = (
    '{ status=$({ { "$@" 2>&1 >&3 4>&-; echo $? >&4; } | '
    f"grep -aExv {shlex.quote(NOISE.decode())} >&2; }} 4>&1); }} 3>&1; exit $status"
)
"""A shell's command that runs its arguments, and keeps those lines back."""
ANSWER_FLAGS = ("-Wno-attributes", "-Wno-builtin-macro-redefined", "-U__BASE_FILE__")
_OVERRULING = "weak section noinline always_inline noipa optimize returns_twice"
_SOURCE_DECIDES = " || ".join(f"__builtin_has_attribute(f, __{n}__)" for n in _OVERRULING.split())
_PREAMBLE = f"""\
#pragma GCC diagnostic ignored "-Wredundant-decls"
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#define MLCOMPOPT_ANSWER(f, answer) \\
    extern char mlcompopt_source_decides[{_SOURCE_DECIDES} ? -1 : 1]; \\
    extern __typeof__(f) f __attribute__((answer));
"""
_SCRIPT = """\
#!/bin/sh
# Written by mlcompopt. GCC runs its programs through this script, by way of -wrapper.
case ${{1##*/}} in cc1 | cc1plus) ;; *) exec "$@" ;; esac
program=$1 source= previous= is_compile=yes answers=
shift
for word; do
    case $previous in -dumpbase | -include | -imacros | -o | -MD | -MMD | -MF | -MT | -MQ) ;; *)
        case $word in -E) is_compile= ;; -*) ;; *) [ -f "$word" ] && source=$word ;; esac ;;
    esac
    previous=$word
done
case ${{source:+$(realpath -- "$source")}} in
{cases}*) exec "$program" "$@" ;;
esac
for word; do  # The source's own options take the place of the program's.
    shift
    case $word in {options}) ;; *) set -- "$@" "$word" ;; esac
done
eval "set -- $options \\"\\$@\\""

with_answers() {{
    previous=
    for word; do
        shift
        [ "$word" = "$source" ] && [ "$previous" != -dumpbase ] && word=-
        set -- "$@" "$word"
        previous=$word
    done
    printf '#include "%s"\\n%s%s' "$source" {preamble} "$answers" |
        "$program" "$@" {flags} "-D__BASE_FILE__=\\"$source\\""
}}
if [ "$answers" ] && [ "$is_compile" ] && [ "${{program##*/}}" = cc1 ]; then
    if output=$(with_answers "$@"); then
        printf "${{output:+%s\\n}}" ${{output:+"$output"}}
        exit
    fi
    printf 'mlcompopt: %s: %s.\\n' "$source" {dropped} >&2
fi
exec "$program" "$@"
"""


def applied(
    tuning: Tuning, argv: Sequence[str], sources: Sequence[str], store: Callable[[str], str]
) -> list[str]:
    """A compile of these real paths, or a link. `store` gives the path of a file with a text."""
    if not sources:
        return [argv[0], *link_flags(tuning), *argv[1:]]
    script = wrapper_script(tuning, sources)
    in_link = tuning.disabled_passes() if tuning.has_lto and "-c" not in argv else []
    return [argv[0], *compile_flags(tuning, script and store(script)), *in_link, *argv[1:]]


def compile_flags(tuning: Tuning, script: str = "") -> list[str]:
    """`script` is the path of a file with `wrapper_script`'s text, unless that was empty."""
    return [*tuning.options, *(["-wrapper", f"/bin/sh,{script}"] if script else [])]


def link_flags(tuning: Tuning) -> list[str]:
    """Under LTO, most options stay with the functions that were compiled with them."""
    return [*tuning.options, *tuning.disabled_passes()] if tuning.has_lto else []


def wrapper_script(tuning: Tuning, sources: Iterable[str] | None = None) -> str:
    """For commands that compile these real paths, or any. Empty if none has choices of its own."""
    names = tuning.named_files
    if sources is not None:
        names = {name for source in sources if (name := named(source, names))}
    cases, is_needed = [], False
    for name in sorted(names, key=lambda name: (-len(name), name)):
        options, answers = tuning.for_source(name)
        is_needed |= bool(answers) or options != tuning.options
        values = map(shlex.quote, (f"/{name}", shlex.join(options), declarations(answers)))
        cases.append("*{}) options={} answers={} ;;\n".format(*values))
    if not is_needed:
        return ""
    return _SCRIPT.format(
        cases="".join(cases),
        options=" | ".join(map(shlex.quote, tuning.options or ["-mlcompopt"])),
        preamble=shlex.quote(_PREAMBLE),
        flags=shlex.join(ANSWER_FLAGS),
        dropped=shlex.quote(DROPPED),
    )


def declarations(answers: Mapping[str, bool]) -> str:
    """A line for each. It doesn't compile if the source has its own say on that function."""
    return "".join(
        f"MLCOMPOPT_ANSWER({symbol}, {'__always_inline__' if inline else '__noinline__'})\n"
        for symbol, inline in sorted(answers.items())
    )


def with_answers(source: str, answers: Mapping[str, bool]) -> str:
    """The text that the script has GCC compile."""
    return f'#include "{source}"\n{_PREAMBLE}{declarations(answers)}'
