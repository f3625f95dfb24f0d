@@SHARED@@
make_scratch
attempt "$@"
