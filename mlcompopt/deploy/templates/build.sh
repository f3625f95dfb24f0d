#!/bin/sh
# Usage: build.sh [CLANG [OUTPUT]]
# Builds the plugin for CLANG (default: clang) as OUTPUT (default: plugin.so beside this script).
# It needs that clang's llvm-config and LLVM headers. LLVM_CONFIG overrides the former.
set -eu

here=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
clang=${1:-clang}
output=${2:-$here/plugin.so}

fail() {
  printf 'build.sh: %s\n' "$1" >&2
  exit 1
}

command -v "$clang" >/dev/null ||
  fail "There is no program '$clang'. Name the clang of your build, as in: build.sh clang-22"
major=$("$clang" -dumpversion | cut -d. -f1)
config=${LLVM_CONFIG:-$("$clang" -print-prog-name=llvm-config)}
install="On Debian, apt install llvm-$major-dev. Elsewhere, set LLVM_CONFIG."
"$clang" -dM -E -x c /dev/null | grep -q __clang__ ||
  fail "$clang is not clang. Name the clang of your build, as in: build.sh clang-22"
[ "$("$config" --version 2>/dev/null | cut -d. -f1)" = "$major" ] ||
  fail "There is no llvm-config for clang $major. $install"
headers=$("$config" --includedir)
[ -f "$headers/llvm/Analysis/MLInlineAdvisor.h" ] ||
  fail "The headers of LLVM $major are missing. $install"
rtti=-frtti
[ "$("$config" --has-rtti)" = YES ] || rtti=-fno-rtti

# LLVM's symbols stay undefined: the clang that loads the plugin has them.
"$clang" --driver-mode=g++ -isystem "$headers" $("$config" --cxxflags | sed 's/^-I.* -std=/-std=/') \
  $rtti -O2 -ffp-contract=off -fPIC -shared "$here/plugin.cpp" -o "$output"
printf 'Built it. Add to the flags of %s: -fpass-plugin=%s\n' "$clang" "$(realpath -- "$output")"
