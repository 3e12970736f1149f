// glibc 2.41 added sinpi and cospi, and 2.42 rsqrt. An older nvcc has declarations of its own that
// conflict with those, so it finds this header first, which gives glibc's other names.
#define cospi(x) glibc_cospi(x)
#define cospif(x) glibc_cospif(x)
#define rsqrt(x) glibc_rsqrt(x)
#define rsqrtf(x) glibc_rsqrtf(x)
#define sinpi(x) glibc_sinpi(x)
#define sinpif(x) glibc_sinpif(x)
#include_next <math.h>
#undef cospi
#undef cospif
#undef rsqrt
#undef rsqrtf
#undef sinpi
#undef sinpif
