#!/usr/bin/env bash
# Runs the C++ tests on CPUs that this machine is not, under qemu. It needs Debian, and `./setup.sh test` first.
set -euo pipefail
cd "$(dirname "$0")/../.."

if ! command -v qemu-aarch64 >/dev/null || ! command -v aarch64-linux-gnu-g++ >/dev/null; then
  as_root=$([[ $EUID == 0 ]] || echo sudo)
  $as_root apt-get update -qq
  $as_root apt-get install -y -qq qemu-user g++-aarch64-linux-gnu >/dev/null
fi

# Only the kernels differ on Arm, and their tests need few of the other sources.
mkdir -p build/arm
gtest=/usr/src/googletest/googletest
compile() { aarch64-linux-gnu-g++ -std=c++20 -ffp-contract=off -Icsrc -I$gtest -I$gtest/include -c -o "build/arm/$1.o" "${@:2}"; }
(
  compile neon -O2 -flax-vector-conversions '-DSKV_SIMD_HEADER="simd/neon.h"' csrc/kernels/unit.cpp
  compile portable -O1 '-DSKV_SIMD_HEADER="simd/portable.h"' csrc/kernels/unit.cpp
) &
kernels=$!
for source in $gtest/src/gtest{-all,_main}.cc csrc/kernels/dispatch.cpp csrc/select/top_k.cpp csrc/runtime/{pool,topology}.cpp \
  csrc/model/layers.cpp tests/cpp/{kernels,select,weights}_test.cpp; do
  compile "$(basename "$source")" "$source"
done
wait $kernels
aarch64-linux-gnu-g++ -static -pthread build/arm/*.o -o build/arm/core_tests 2>/dev/null

EXPECTED_ISA=neon qemu-aarch64 build/arm/core_tests --gtest_brief=1
EXPECTED_ISA=portable qemu-x86_64 -cpu Nehalem "${1:-build/tests/core_tests}" --gtest_brief=1
EXPECTED_ISA=avx2 qemu-x86_64 -cpu Haswell,check=off "${1:-build/tests/core_tests}" --gtest_brief=1
