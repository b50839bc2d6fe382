#!/usr/bin/env bash
# Builds a wheel into dist/ whose CUDA module runs on sm_80 to sm_120, so that its users need no compiler.
# It serves the Python that runs it ($PYTHON, or python3), and any glibc that is at least as new as this machine's.
set -euo pipefail
cd "$(dirname "$0")/.."
command -v nvcc >/dev/null || { echo "This needs nvcc 12.8 or later on the PATH." >&2; exit 1; }

# Code for sm_80 also runs on sm_86 and sm_89. The PTX of sm_90 serves whatever else is newer.
export CUDAARCHS="80-real;90;100-real;120-real"
export CMAKE_ARGS="-DSPARSE_KV_CUDA=ON -DCMAKE_CUDA_FLAGS=--threads=0 ${CMAKE_ARGS:-}"
"${PYTHON:-python3}" -m pip wheel --no-deps --wheel-dir dist "$@" .
