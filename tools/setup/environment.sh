# Sourced by tools/demo and tools/test. `prepare EXTRAS` makes .venv and installs the project there,
# again whenever pyproject.toml has changed. PYTHON names the interpreter to use.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
venv=$root/.venv

prepare() {
    local python=${PYTHON:-python3} stamp=$venv/.installed${1:+-$1}
    cmp -s "$root/pyproject.toml" "$stamp" && return
    if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
        if ! "$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))'; then
            echo "mlcompopt needs Python 3.11 to 3.13. Name one, as in PYTHON=python3.12 $0" >&2
            exit 1
        fi
        "$python" -m venv "$venv"
    fi
    echo "Installing mlcompopt into $venv (once; TensorFlow and clang take a few minutes)" >&2
    # Few of TensorFlow's modules are ever imported, so Python compiles them then, if it may.
    local compile=--no-compile
    [[ -z ${PYTHONDONTWRITEBYTECODE:-} ]] || compile=--compile
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$compile" \
        --editable "$root${1:+[$1]}"
    cp "$root/pyproject.toml" "$stamp"
}
