#!/usr/bin/env bash
# Runs the CPU kernel's tests on builds that this x86-64 machine may be unable to run: `tools/emulate.sh arm|avx512`.
#
# arm:     cross-compiled, with Python and JAX for Arm, all under qemu-user.
# avx512:  the three AVX-512 builds, with SIMDe's portable versions of the intrinsics, since qemu has no AVX-512.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD work=$PWD/build/emulated/$1
need() {
    [ -e "$1" ] || { echo "$1 is missing: apt-get install qemu-user g++-aarch64-linux-gnu libsimde-dev" >&2 && exit 1; }
}

# A copy of the tree, since the library is built in place.
rm -rf "$work/tree" && mkdir -p "$work/tree"
tar -c --exclude='./.*' --exclude=./build --exclude='*.so' . | tar -x -C "$work/tree"
cd "$work/tree"

case $1 in
arm)
    need /usr/bin/qemu-aarch64 && need /usr/bin/aarch64-linux-gnu-g++
    if [ ! -e "$work/.ready" ]; then
        micromamba create --quiet --yes --prefix "$work/python" --platform linux-aarch64 --channel conda-forge python=3.11
        "$root/.venv/bin/pip" install --quiet --upgrade --target "$work/python/lib/python3.11/site-packages" \
            --python-version 3.11 --platform=manylinux{_2_28,_2_27,2014}_aarch64 --only-binary :all: --constraint constraints.txt \
            fsspec grpcio huggingface_hub hypothesis jax jaxtyping joblib protobuf psutil pytest pytest-timeout pytest-xdist setuptools tqdm xxhash
        touch "$work/.ready"
    fi
    python=(qemu-aarch64 -L /usr/aarch64-linux-gnu "$work/python/bin/python3.11")
    compiler=aarch64-linux-gnu-g++ builds="neon_dot portable"
    ;;
avx512)
    need /usr/include/simde
    cat >"$work/immintrin.h" <<'HEADER'
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#undef _mm512_madd_epi16  // Debian's SIMDe gives this alias the wrong arguments.
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_testn_epi16_mask(a, b) ~simde_mm512_test_epi16_mask(a, b)
typedef simde__mmask32 __mmask32;
// It lacks these, so each is made of two 256-bit halves.
static __m512i _mm512_cvtepu16_epi32(__m256i bits) {
  const __m256i halves[] = {_mm256_cvtepu16_epi32(_mm256_castsi256_si128(bits)), _mm256_cvtepu16_epi32(_mm256_extracti128_si256(bits, 1))};
  return _mm512_loadu_si512(halves);
}
static __m512i _mm512_cvtepi8_epi32(__m128i bytes) {
  const __m256i halves[] = {_mm256_cvtepi8_epi32(bytes), _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8))};
  return _mm512_loadu_si512(halves);
}
static __m512 _mm512_cvtph_ps(__m256i bits) {
  const __m256 halves[] = {_mm256_cvtph_ps(_mm256_castsi256_si128(bits)), _mm256_cvtph_ps(_mm256_extracti128_si256(bits, 1))};
  return _mm512_loadu_ps(halves);
}
HEADER
    cat >"$work/c++" <<SCRIPT
#!/usr/bin/env bash
[[ "\$*" != *-mavx512* ]] || set -- "\${@/#-m[af]*/-w}" -I"$work" -O1 -DMOE_UNROLL= -DSIMDE_NO_NATIVE
exec c++ "\$@" '-D__builtin_cpu_supports(feature)=true'
SCRIPT
    chmod +x "$work/c++"
    python=("$root/.venv/bin/python")
    compiler=$work/c++ builds="avx512_bf16 avx512_vnni avx512"
    ;;
*) echo "usage: $0 arm|avx512" >&2 && exit 2 ;;
esac

CC=$compiler CXX=$compiler LDSHARED="$compiler -shared" LDCXXSHARED="$compiler -shared" "${python[@]}" setup.py --quiet build_ext --inplace
# The tests would skip a build that is missing.
"${python[@]}" -c 'import sys; from moe_cluster.kernels.cpu import native; assert {*sys.argv[1:]} <= {*native.instruction_sets()}' $builds
"${python[@]}" -m pytest -q -m '' -k "(cpu:${builds// / or cpu:}) and not emulated" tests/kernels/test_{contract,rounded,accuracy}.py
