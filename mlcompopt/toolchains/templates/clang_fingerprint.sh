@@SHARED@@
# fingerprint_of SOURCE COMMAND... preprocesses that source alone, and writes no other file.
fingerprint_of() {
    one=$1 before=
    shift
    for word; do
        shift
        case $before,$word in
            -o,* | -M[FJQT],* | *,-o | *,-c | *,-M* | *,-Wp,-M* | *,-*save-temps* | *,-ftime-trace*) ;;
            ,* | -include*,* | *,-*) set -- "$@" "$word" ;;
            *.c | *.cc | *.cpp | *.cxx | *.C | *.c++) ;;
            *) [ "$word" = "$one" ] || set -- "$@" "$word" ;;
        esac
        before=${word:-.}
    done
    "$@" -Qunused-arguments -w -E "$one" -o "$scratch/unit.i" 2>/dev/null &&
        fingerprint "$one" "$scratch/unit.i" clang "$@"
}
