#!/usr/bin/env bash
# Installs sparse_kv into .venv, then runs the demo or the tests:  ./setup.sh demo | test
set -euo pipefail
cd "$(dirname "$0")"
[[ $# == 1 && ($1 == demo || $1 == test) ]] || { echo "usage: ./setup.sh demo | test" >&2; exit 2; }

[[ -d .venv ]] || python3 -m venv .venv
export PATH="$PWD/.venv/bin:$PATH"
# Most modules of the dependencies are never imported, so they are compiled on first use, and that is kept.
export PIP_COMPILE=false
unset PYTHONDONTWRITEBYTECODE

# PyPI's torch brings gigabytes of CUDA libraries. Without a GPU, prefer a CPU build: first from wherever pip is
# set up to look, then from PyTorch's own index.
if ! nvidia-smi -L >/dev/null 2>&1 && ! pip show torch >/dev/null 2>&1; then
  local_build=$(pip index versions torch 2>/dev/null | grep -oE '[0-9.]+\+cpu' | sed -n 1p || true)
  if [[ -n $local_build ]]; then
    pip install -q "torch==$local_build"
  else
    pip install -q --retries 1 torch --index-url https://download.pytorch.org/whl/cpu ||
      echo "No CPU build of torch could be had; using the default one." >&2
  fi
fi

if [[ $1 == demo ]]; then
  pip install -q .
  exec sparse-kv demo
fi

if ! echo '#include <gtest/gtest.h>' | "${CXX:-c++}" -std=c++20 -E -x c++ - >/dev/null 2>&1; then
  command -v apt-get >/dev/null || { echo "Install GoogleTest's development package, then run this again." >&2; exit 1; }
  as_root=$([[ $EUID == 0 ]] || echo sudo)
  $as_root apt-get update -qq
  $as_root apt-get install -y -qq libgtest-dev
fi
# One build makes the modules and the C++ tests. Without a GPU, compiling for one generation is check enough.
nvidia-smi -L >/dev/null 2>&1 || export CUDAARCHS=${CUDAARCHS:-80-real}
CMAKE_ARGS="-DSPARSE_KV_TESTS=ON -DCMAKE_RUNTIME_OUTPUT_DIRECTORY='$PWD/build/tests' ${CMAKE_ARGS:-}" pip install -q ".[dev]"
build/tests/core_tests --gtest_brief=1
# The tests that need a download or a browser, and the sweep over every model type, are left to .ci/run.
OMP_NUM_THREADS=1 pytest -q --numprocesses 2 --dist worksteal -m "not hub and not sweep and not browser"
