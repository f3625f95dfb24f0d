#!/bin/sh
# Written by mlcompopt. Usage: mlcompopt-apply [ccache] COMPILER ARGUMENTS...
# Runs a compile or a link under the policy in this folder. Other commands run unchanged.
[ -z "${MLCOMPOPT_APPLYING:-}" ] || exec "$@"
MLCOMPOPT_APPLYING=$(CDPATH='' cd -- "${0%/*}" && pwd)
export MLCOMPOPT_APPLYING
is_gcc=@@IS_GCC@@ is_fitted=@@IS_FITTED@@ wanted_kind=@@KIND@@ extra_kind=@@EXTRA_KIND@@

if [ @@NEEDS_LAUNCHER@@ ]; then
    MLCOMPOPT_POLICY=$MLCOMPOPT_APPLYING exec "${MLCOMPOPT_CC:-mlcompopt-cc}" "$@"
fi
@@FINGERPRINT@@
# choose 'SOURCE|OBJECT' sets the unit's $name and $digest. For clang it also sets the $flags and the
# $table of the unit as it was verified, and the $general flags for one that has changed.
choose() {
    name= digest= general=@@GENERAL@@ table=
    flags=$general
    case $1 in
@@UNITS@@    esac
}

reaches_link() {
    case $1 in
@@LINKS@@    esac
}

# For lld: the flags and the rows of the table for the unit with this mark.
add_to_link() {
    case $1 in
@@LINKED_UNITS@@    esac
}

look_at() {
    case $before in
        -o) output=$1 ;;
        @@TAKES_VALUE@@) ;;
        *)
            case $1 in
                - | -E | -M | -MM | -fsyntax-only | -\#\#\# | --version | --help | -dump* | -print-*) stops=yes ;;
                -c | -S | -r) is_link= ;;
                -fno-lto) kind=plain ;;
                -flto=thin) kind=thin ;;
                -flto | -flto=*) kind=full ;;
                -fPIC | -fpic | -shared) is_shared=yes ;;
                -fsanitize=*cfi* | -fwhole-program-vtables | -fvirtual-function-elimination) has_cfi=yes ;;
                -o?*) output=${1#-o} ;;
                -L?*) folders="$folders$newline${1#-L}" ;;
                -l?*) libraries="$libraries$newline${1#-l}" ;;
                -*) ;;
                *.c | *.cc | *.cpp | *.cxx | *.C | *.c++) sources="$sources$newline$1" ;;
                *.o | *.obj | *.a) objects="$objects$newline$1" ;;
            esac
            ;;
    esac
    before=$1
}

newline='
'
tool=${1##*/}
[ "$tool" = ccache ] && tool=${2##*/}
kind=plain is_link=yes sources= objects= folders= libraries= output= before= stops= is_shared= has_cfi=
set -f
for word; do
    case $word in
        @*) for inner in $(tr -d "\"'" 2>/dev/null <"${word#@}"); do look_at "$inner"; done ;;
        *) look_at "$word" ;;
    esac
done
[ -z "$stops" ] && [ "$sources$objects" ] || exec "$@"
output=$(realpath -m -- "${output:-a.out}")
[ "$is_link" ] && ! reaches_link "$output" && is_link= && [ -z "$sources" ] && exec "$@"
IFS=$newline
for source in $sources; do choose "$(realpath -- "$source")|$output" || exec "$@"; done
[ "$sources$is_link" ] || exec "$@"
if [ "$sources" ] && [ "$wanted_kind" ] && [ "${extra_kind:-$kind}" != "$wanted_kind" ]; then
    # A build with LTO may have some sources without. If all are, its link says so.
    [ "$is_fitted$kind" = yesplain ] || say "The policy is for a build with @@LABEL@@, so it steps aside."
    exec "$@"
fi

pass=-Xlinker is_linker=
case $tool in ld | ld.* | *-ld | *-ld.* | lld*) pass= is_linker=yes ;; esac
if [ -z "$is_gcc" ]; then
    make_scratch
    : >"$scratch/rows"
    : >"$scratch/flags"
    marks=
    for source in $sources; do
        choose "$(realpath -- "$source")|$output"
        if [ "$digest" ] && fingerprint_of "$source" "$@" && [ "$fingerprint" = "$digest" ]; then
            marks="$marks${newline}@@MARK@@$digest"
        elif [ "$digest" ]; then
            say "$name has changed since the policy was verified, so it goes without its own choices."
            flags=$general table=
        fi
        [ "$sources" = "$newline$source" ] || flags=$general table=
        printf '%s\n' "$flags" >"$scratch/flags"
        printf '%s' "$table" >"$scratch/rows"
    done
    if [ "${marks:-$is_fitted}" = "$is_fitted" ] && grep -q inline-threshold=-[0-9][0-9][0-9] "$scratch/flags"; then
        [ -f "$scratch/unit.i" ] || fingerprint_of "$source" "$@"
        # Without inlining, FORTIFY's checks would lose their limits.
        ! grep -q object_size "$scratch/unit.i" || sed -i '/inline-threshold=-[0-9][0-9][0-9]/d' "$scratch/flags"
    fi
fi
IFS=" $newline"

# The flags of the policy's rungs.
if [ "$is_linker" ]; then
    set -- "$@" @@FOR_LLD@@
else
    for word in @@COMPILE@@; do
        case $is_shared$word in yes-fno-pie) ;; *) set -- "$@" "$word" ;; esac
    done
    for word in @@LINK@@; do
        case $is_shared$word in yes-no-pie) ;; *) [ -z "$is_link" ] || set -- "$@" "$word" ;; esac
    done
fi

if [ "$is_gcc" ]; then
    [ "$is_linker" ] && exec "$@"
    exec "$@" -wrapper '/bin/sh,-c,exec /bin/sh "$MLCOMPOPT_APPLYING/@@GCC_SCRIPT@@" "$@",sh'
fi

if [ "$is_link" ] && [ "$wanted_kind" ] && [ "$wanted_kind" != plain ]; then
    IFS=$newline
    for name in $libraries; do
        for folder in $folders; do objects="$objects$newline$folder/lib$name.a"; done
    done
    if [ "$has_cfi" ] || grep -aqs -e llvm.type.test -e llvm.type.checked $objects /dev/null; then
        say "CFI and whole-program vtables need lld's own passes, so the policy steps aside."
    elif [ "$sources" ] || LC_ALL=C grep -aqs "$(printf 'BC\300\336')" $objects; then
        flags=@@LINK_FLAGS@@ table=
        for mark in $({ printf '%s\n' $marks; grep -aohs '@@MARK@@[0-9]*-[0-9]*' $objects /dev/null; } | sort -u); do
            add_to_link "$mark"
        done
        printf '%s' "$table" | sort -u >"$scratch/rows"
        [ "$table" ] && flags=$flags$newline@@LINK_READING@@
        printf '%s\n' "$flags" | sed "/./s/^/$pass /" >>"$scratch/flags"
    elif [ "$is_fitted" ]; then
        say "The policy is for a build with @@LABEL@@, so it steps aside."
    fi
    IFS=" $newline"
fi
has_failed=
attempt "@$scratch/flags" "$@" 9<"$scratch/rows"
if [ "$marks" ] && [ -z "$is_link$has_failed" ] && [ "$wanted_kind" != plain ] && [ -f "$output" ]; then
    printf '\221\011\0\0\020\0\0\0%-64s' "${marks#"$newline"}" >>"$output" # A block that LLVM skips.
fi
