say() {
    printf 'mlcompopt: %s\n' "$1" >&2
}

# Makes the folder $scratch, which goes when this script ends.
make_scratch() {
    case ${TMPDIR:-} in '' | [!/]* | *[,\']*) scratch=/tmp ;; *) scratch=$TMPDIR ;; esac
    scratch=$(mktemp -d "$scratch/mlcompopt.XXXXXX") || exit
    trap 'rm -rf "$scratch"' EXIT
    trap 'exit 130' INT
    trap 'exit 143' TERM HUP
}

# fingerprint SOURCE PREPROCESSED COMPILER FLAG...
# Sets $fingerprint. It leaves out whatever depends on the folder or on the time of the build.
fingerprint() {
    fingerprint=$(
        file=$1 text=$2
        shift 2
        {
            printf '%s\n' "$1"
            for flag; do
                case $flag in
                    */* | -Wl,* | -Wp,* | -f*color* | -fdiagnostics* | -fmessage* | -fdump* | \
                        -fopt-info* | -fcallgraph* | -fstack-usage | -fverbose-asm | -fpch* | \
                        -f*prefix-map* | -frandom-seed* | -fpreprocessed | -fworking-directory) ;;
                    -O* | -f* | -m* | -W* | -w | -std* | -pedantic* | --param* | --target*)
                        printf '%s\n' "$flag" ;;
                esac
            done
            cat "$file"
            LC_ALL=C sed -E '/^#( [0-9]|define|undef)|^[[:space:]]*$/d
                /"/!b
                s/"[^"]*\.(c|h|cc|hh|cpp|hpp|cxx|inc|def|tcc)"//g
                s/"([A-Z][a-z]{2} ){1,2}[ 0-9]{2} [0-9: ]{4,13}"|"[0-9:]{8}"//g' "$text"
        } | cksum
    )
    fingerprint=${fingerprint% *}-${fingerprint#* }
}

# attempt CHOICES COMMAND... runs clang or lld with one more word, and without it if that fails.
# LLVM's line for each symbol that a module lacks is left out.
attempt() {
    choices=$1 colour=
    shift
    case "${1##*/} $*" in *lld\ * | *-f*color*) ;; *) [ -t 2 ] && colour=-fdiagnostics-color ;; esac
    if "$@" $colour "$choices" 2>"$scratch/said"; then
        [ -s "$scratch/said" ] || return 0
        grep -aExv '(Function in CSV file at line |[0-9]+| does not exist\.)+' "$scratch/said" >&2
        return 0
    fi
    "$@" || exit
    say "This command fails under the policy, so it goes without: $(head -n 1 "$scratch/said")"
    has_failed=yes
}
