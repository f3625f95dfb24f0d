#!/bin/sh
# Written by mlcompopt. GCC's driver runs each of its programs through this script, by -wrapper.
#
# The build's own command always has the last word on errors, warnings and dependencies. The code
# is then made again under the policy, silently. If that fails, the build's own code stays.
here=${0%/*}
notes=${MLCOMPOPT_NOTES:-}
trusts=@@TRUSTS@@ has_lto=@@HAS_LTO@@ outlines=@@OUTLINES@@
members=@@MEMBERS@@ states=@@STATES@@

@@SHARED@@
# choose 'SOURCE|OBJECT' sets the unit's $name and $digest, and its choices: the $general options
# for a source that has changed, and else its $options, the functions that stay $calls, and the
# $passes that single functions go without. It fails for a compile that the policy doesn't reach.
choose() {
    name= digest= is_quiet= general=@@OPTIONS@@ calls= passes=
    options=$general
    case $1 in
@@UNITS@@    esac
}

# Prints the flags for the functions of an LTO link, given the marks that its objects have.
passes_of_link() {
    for mark; do
        case $mark in
@@LINKED_UNITS@@        esac
    done
}

reaches_link() {
    case $1 in
@@LINKS@@    esac
}

outline() {
    [ "$outlines" ] || return 0
    [ "$notes" ] && [ -z "$has_lto" ] && cp "$1" "$notes/assembly"
    @@OUTLINER@@ "$here/outlining.json" "$1"
}

# Sets $object to the real path that the driver's -o names.
find_object() {
    eval "set -- $COLLECT_GCC_OPTIONS"
    object=a.out
    while [ $# -gt 1 ]; do
        [ "$1" = -o ] && object=$2
        shift
    done
    object=$(realpath -m -- "$object")
}

# Writes the assembly in the file $1 to where the driver expects it.
deliver() {
    if [ "$assembly" = - ]; then cat "$1"; else cat "$1" >"$assembly"; fi
}

compile() {
    input= assembly= level=-O0 is_text= dependencies= before=-I
    for word; do
        case $before in
            -o) assembly=$word ;;
            -[ADIU] | -i*[a-z] | -MD | -MMD | -M[FQT] | -dump* | -aux*) ;;
            *)
                case $word in
                    - | -E | -fsyntax-only | --output-pch* | --help*) exec "$@" ;;
                    -O*) level=$word ;;
                    -MD | -MMD) dependencies='-MF /dev/null' ;;
                    -fpreprocessed) is_text=yes ;;
                    -*) ;;
                    *) [ -f "$word" ] && input=$word ;;
                esac
                ;;
        esac
        before=$word
    done
    case $level in -O0 | -Og) [ "$notes" ] || exec "$@"; is_debug=yes ;; *) is_debug= ;; esac
    [ "$input" ] && [ "$assembly" ] || exec "$@"
    source=$input
    if [ "$is_text" ]; then # With -save-temps, the first line says what was preprocessed.
        IFS='"' read -r before word rest <"$input"
        [ -f "$word" ] && source=$word
    fi
    find_object
    choose "$(realpath -- "$source")|$object" || exec "$@"
    [ "$is_debug" ] && options= calls= passes= outlines=
    [ "$has_lto" ] && outlines=
    [ "$notes$options$general$calls$passes$outlines" ] || [ "$has_lto" -a "$digest" ] || exec "$@"

    tool=$1 before=
    for word; do # From here on, the arguments lack the tool, the input and the output.
        shift
        case $before,$word in
            ,* | -o,* | *,-o) ;;
            -dumpbase,* | -include,* | -MQ,* | -MT,*) set -- "$@" "$word" ;;
            *) [ "$word" = "$input" ] || set -- "$@" "$word" ;;
        esac
        before=${word:-.}
    done
    if [ "$notes" ]; then scratch=$notes; else make_scratch; fi

    text=$input
    if [ -z "$is_text" ] && [ "$digest$calls" ]; then
        text=$scratch/unit.i
        "$tool" "$@" -E "$input" -o "$text" 2>"$scratch/log" || {
            "$tool" "$@" "$input" -o "$assembly"
            exit
        }
    fi
    if [ "$digest" ]; then
        version=${tool%/*}
        fingerprint "$source" "$text" "${version##*/}" "$@"
    fi
    [ "$digest" = survey ] && { survey "$@"; exit; }

    is_verified=
    [ "$digest" ] && [ "$digest" = "$fingerprint" ] && is_verified=yes
    if [ -z "$notes" ] && { [ -z "$is_verified" ] || [ -z "$is_quiet" ]; }; then
        "$tool" "$@" "$input" -o "$scratch/own.s" || exit
    fi
    if [ -z "$is_verified$trusts" ] && [ "$digest" ]; then
        say "$name has changed since the policy was verified, so it goes without its own choices."
        options=$general calls= passes=
    fi

    if [ "$calls" ]; then
        [ "$text" = "$input" ] && cat "$input" >"$scratch/unit.i"
        text=$scratch/unit.i
        for function in $calls; do
            printf '\nextern __typeof__(%s) %s __attribute__((__noinline__));' $function $function
        done >>"$text"
    fi
    [ "$text" = "$input" ] || is_text=-fpreprocessed
    printf '%s\n' "$passes" >"$scratch/passes"
    if (
        unset DEPENDENCIES_OUTPUT SUNPRO_DEPENDENCIES
        eval "set -- $options \"\$@\""
        "$tool" "$@" "@$scratch/passes" -w $dependencies ${is_text:+-fpreprocessed} "$text" \
            -o "$scratch/unit.s" && outline "$scratch/unit.s"
    ) >"$scratch/log" 2>&1; then
        [ "$has_lto" ] && [ "$is_verified" ] && printf '\t.ident "@@MARK@@%s"\n' "$digest" >>"$scratch/unit.s"
        deliver "$scratch/unit.s"
    elif [ "$notes" ]; then
        grep -v 'disable pass' "$scratch/log" >&2
        exit 1
    else
        say "$source doesn't compile under the policy, so it goes without."
        if [ -f "$scratch/own.s" ]; then set -- "$@" -w; fi
        "$tool" "$@" "$input" -o "$assembly"
    fi
}

# The build's own compile, with what a search has to know of its functions.
survey() {
    printf '%s' "$fingerprint" >"$notes/digest"
    set -- "$@" "-fdump-ipa-cgraph=$notes/graph" "$input" -o "$assembly"
    version=${version##*/}
    [ "${version%%.*}" -ge 9 ] 2>/dev/null && set -- "$@" "-fdump-tree-local-fnsummary1=$notes/sizes"
    "$tool" "$@" 2>"$notes/said" || { cat "$notes/said" >&2; exit 1; }
}

# With LTO the link makes the code. Its driver passes the options on, but not -wrapper.
link() {
    find_object
    [ "$has_lto$members" ] && reaches_link "$object" || exec "$@"
    make_scratch
    ln -s "$(realpath -- "$here")" "$scratch/policy" # Its own path may have a comma or a quote.
    wrapper=/bin/sh,$scratch/policy/${0##*/}
    [ "$notes" ] || compile_members
    if [ "$has_lto" ]; then
        COLLECT_GCC_OPTIONS=@@LINK_OPTIONS@@"$COLLECT_GCC_OPTIONS '-wrapper' '$wrapper'"
        MLCOMPOPT_LINK=$scratch
        export MLCOMPOPT_LINK
    fi
    if [ "$members" ]; then
        link_with_members "$@" && return
        [ "$notes" ] && { cat "$scratch/said" >&2; exit 1; }
        "$@" || exit
        say "The link fails with the rebuilt C library, so it has the toolchain's."
    else
        "$@"
    fi
}

compile_members() {
    count=0
    for member in $members; do
        case $member in
@@MEMBER_FLAGS@@        esac
        "$COLLECT_GCC" "$@" -c "$here/$member" -o "$scratch/$member.o" -wrapper "$wrapper" &
        count=$((count + 1))
        [ $((count % 4)) != 0 ] || wait
    done
    wait
}

# Their objects go ahead of the C library, which may be named in a response file. A trial has
# compiled them already. The link fails if it also takes the toolchain's copy of one with variables.
link_with_members() (
    folder=$scratch libc='(-l|.*/lib)[cgm](_nano)?(\.a)?'
    [ "$notes" ] && folder=.
    for member in $members; do printf '%s\n' "$folder/$member.o"; done >"$scratch/members"
    is_due=yes
    for word; do
        shift
        case $is_due,$word in
            yes,@*)
                if line=$(grep -nxEm 1 -e "$libc" "${word#@}"); then
                    { head -n $((${line%%:*} - 1)) "${word#@}"; cat "$scratch/members"
                        tail -n "+${line%%:*}" "${word#@}"; } >"$scratch/inputs"
                    word=@$scratch/inputs is_due=
                fi
                ;;
            yes,-plugin*) ;;
            yes,-l[cgm] | yes,-l[cg]_nano | yes,*/lib[cgm].a | yes,*/lib[cg]_nano.a)
                for member in $members; do set -- "$@" "$folder/$member.o"; done
                is_due=
                ;;
        esac
        set -- "$@" "$word"
    done
    for symbol in $states; do set -- "$@" "--trace-symbol=$symbol"; done
    LC_ALL=C "$@" 2>"$scratch/said" >"$scratch/printed" || return
    traced=": (reference to|definition of) ($(printf %s "$states" | tr ' ' '|'))\$"
    cat "$scratch/said" "$scratch/printed" | grep -E "\.a\(.*\)$traced" | grep -q definition && return 1
    grep -vE "$traced" "$scratch/printed"
    grep -vE "$traced" "$scratch/said" >&2
    return 0
)

make_code() {
    assembly= before= resolution=
    for word; do
        [ "$before" = -o ] && assembly=$word
        case $word in -fresolution=*) resolution=${word#*=} ;; esac
        before=$word
    done
    if [ "$resolution" ]; then # This is the first stage, which knows the link's objects.
        marks=$(sed -nE '/^[0-9]+ [0-9a-f]+ [A-Z_]+ /d; s/(@0x[0-9a-f]+)? [0-9]+$//p' "$resolution" |
            sort -u | tr '\n' '\0' | xargs -0 grep -aoh '@@MARK@@[0-9]*-[0-9]*' 2>/dev/null)
        passes_of_link ${trusts:+all} $marks >"$MLCOMPOPT_LINK/passes"
    fi
    case " $* " in *' -fwpa'*) exec "$@" ;; esac
    log=$MLCOMPOPT_LINK/$$
    [ -f "$MLCOMPOPT_LINK/passes" ] || : >"$MLCOMPOPT_LINK/passes"
    [ "$assembly" = - ] && exec "$@"
    if "$@" "@$MLCOMPOPT_LINK/passes" 2>"$log" && outline "$assembly" 2>>"$log"; then
        grep -v 'disable pass .* for function' "$log" >&2
        exit 0
    elif [ "$notes" ]; then
        grep -v 'disable pass' "$log" >&2
        exit 1
    fi
    say "The link doesn't make its code under the policy, so it goes without the rest of it."
    "$@"
}

assemble() {
    [ "$notes" ] && [ "${MLCOMPOPT_LINK:-}" ] || exec "$@"
    "$@" || exit
    while [ "$1" != -o ]; do shift; done
    cp "$2" "$notes/object-$$"
}

case $1 in
    @@TARGET@@/cc1 | @@TARGET@@/cc1plus) compile "$@" ;;
    @@TARGET@@/lto1) make_code "$@" ;;
    @@TARGET@@/collect2) link "$@" ;;
    as | */as | *-as) assemble "$@" ;;
    *) exec "$@" ;;
esac
