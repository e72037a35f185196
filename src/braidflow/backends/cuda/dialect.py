"""CUDA C. Kernels are written in OpenCL's words, which this prelude defines."""

from braidflow.kernel.targets.processor import Dialect

_PRELUDE = """\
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

# A launch of 128 threads must fit whatever registers a kernel would like.
DIALECT = Dialect(
    prelude=_PRELUDE,
    entry='extern "C" __global__ void __launch_bounds__(128)',
    sized_entry='extern "C" __global__ void __launch_bounds__({})',
    shared="__shared__",
    byte="schar",
    float64_prelude="",
)
