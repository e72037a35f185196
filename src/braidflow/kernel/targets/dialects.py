"""What OpenCL C and CUDA C do not share. Kernels are written in OpenCL's words, which CUDA's prelude defines."""

from __future__ import annotations

from typing import NamedTuple


class Dialect(NamedTuple):
    prelude: str
    # What precedes a kernel's name, without and with a fixed size of work-group.
    entry: str
    sized_entry: str
    # What declares an array that a work-group shares.
    shared: str
    # The name of a signed byte.
    byte: str


_OPENCL = "#pragma OPENCL FP_CONTRACT OFF\n"

_CUDA = """\
typedef signed char schar;
typedef unsigned char uchar;
typedef unsigned short ushort, half;
typedef unsigned int uint;
typedef unsigned long ulong;
#define __global
#define __local
#define __private
#define get_group_id(dim) ((long)blockIdx.x)
#define get_local_id(dim) ((long)threadIdx.x)
#define get_global_id(dim) ((long)blockIdx.x * blockDim.x + threadIdx.x)
#define barrier(fence) __syncthreads()
#define atomic_cmpxchg(place, expected, value) atomicCAS((int*)(place), expected, value)
#ifndef NAN
#define NAN __int_as_float(0x7FC00000)
#endif
#ifndef INFINITY
#define INFINITY __int_as_float(0x7F800000)
#endif
template <typename To, typename From> static inline To same_bits(From value) {
  static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}
static inline float vload_half(int, const half* place) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(*place));
  return value;
}
static inline void vstore_half_rte(float value, int, half* place) {
  half bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  *place = bits;
}
""" + "".join(
    f"#define as_{name} same_bits<{name}>\n"
    for name in "schar uchar short ushort int uint long ulong float double".split()
)

DIALECTS = {
    "opencl": Dialect(
        _OPENCL, "__kernel void", "__kernel __attribute__((reqd_work_group_size({}, 1, 1))) void", "__local", "char"
    ),
    # A launch of 128 threads must fit whatever registers a kernel would like.
    "cuda": Dialect(
        _CUDA,
        'extern "C" __global__ void __launch_bounds__(128)',
        'extern "C" __global__ void __launch_bounds__({})',
        "__shared__",
        "schar",
    ),
}
