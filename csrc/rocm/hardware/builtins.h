// Every builtin that the kernels use, once for AMD and once for NVIDIA. Only the headers of this folder
// know the vendor. A pair of fp16 values travels as a u32, the first value in the low half.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr int WAVE = 32;

// KERNEL takes a workgroup's threads and, for NVIDIA's register allocator, how many workgroups should fit a processor.
#ifdef __AMDGCN__
#define DEVICE __attribute__((device, always_inline)) inline
#define CONSTEXPR __attribute__((host, device)) constexpr
#define LDS __attribute__((shared))
#define TABLE static const __attribute__((device, aligned(16)))
#define KERNEL(threads, ...) extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void
#else
#define DEVICE __device__ __forceinline__
#define CONSTEXPR __host__ __device__ constexpr
#define LDS __shared__
#define TABLE static __device__ __align__(16) const
#define KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__) void
#endif
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

// A kernel's parameter. What a kernel only reads, nothing else writes while it runs.
template <class T> struct ParameterOf { using Type = T; };
template <class T> struct ParameterOf<const T*> { using Type = const T* __restrict__; };
template <class T> using Parameter = typename ParameterOf<T>::Type;

// N values that one instruction loads or stores.
template <class T, int N>
struct alignas(sizeof(T) * N) Vec {
    T item[N];
    DEVICE T& operator[](int i) { return item[i]; }
    DEVICE const T& operator[](int i) const { return item[i]; }
};

template <class To, class From>
DEVICE To bits_as(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    __builtin_memcpy(&to, &from, sizeof(To));
    return to;
}

#ifdef __AMDGCN__

template <class T, int N>
using Native = T __attribute__((ext_vector_type(N)));
using Half2 = Native<_Float16, 2>;

DEVICE u32 thread_id() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 group_x() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE u32 group_y() { return __builtin_amdgcn_workgroup_id_y(); }
DEVICE u32 group_z() { return __builtin_amdgcn_workgroup_id_z(); }
DEVICE u32 wave_id() { return u32(__builtin_amdgcn_readfirstlane(thread_id())) / WAVE; }

template <class T, int N>
DEVICE Vec<T, N> load(const void* from) { return bits_as<Vec<T, N>>(*static_cast<const Native<T, N>*>(from)); }
template <class T, int N>
DEVICE void store(void* to, Vec<T, N> value) { *static_cast<Native<T, N>*>(to) = bits_as<Native<T, N>>(value); }

// Both barriers order LDS alone, so loads from memory stay in flight across them.
DEVICE void barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}
DEVICE void wave_barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront", "local");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront", "local");
}
// The compiler moves no instruction across this.
DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }
// The value is computed by here. Else the compiler puts off work until its next use, and spills what it waits on.
template <class T>
DEVICE void settle(T& value) { asm volatile("" : "+v"(value)); }

// A lane's offset from a wave's base. A load takes 32 bits of it for free, unless the compiler has split a large
// constant off, which then costs two 64-bit additions.
DEVICE u32 lane_offset(u32 offset) {
    asm("" : "+v"(offset));
    return offset;
}
// The same with a constant on top, of which the instruction holds 11 bits.
DEVICE const u8* address(const u8* base, u32 offset, int further) {
    return base + (further >= 2048 ? lane_offset(offset + (further & ~2047)) : offset) + further % 2048;
}

// The value of lane (this lane ^ MASK). Every lane of the wave must take part.
template <int MASK>
DEVICE u32 lane_xor(u32 value) {
    constexpr int ROW_XMASK = 0x160;
    if constexpr (MASK == 16) return __builtin_amdgcn_permlanex16(value, value, 0x76543210, 0xfedcba98, false, true);
    else return __builtin_amdgcn_update_dpp(0u, value, ROW_XMASK + MASK, 0xf, 0xf, true);
}
DEVICE u32 largest_of_wave(u32 value) {
    const auto larger = [&](u32 other) { value = other > value ? other : value; };
    larger(lane_xor<1>(value)), larger(lane_xor<2>(value)), larger(lane_xor<4>(value));
    larger(lane_xor<8>(value)), larger(lane_xor<16>(value));
    return value;
}
DEVICE u32 wave_vote(bool vote) { return __builtin_amdgcn_ballot_w32(vote); }
DEVICE u32 read_lane(u32 value, u32 lane) { return __builtin_amdgcn_readlane(value, lane); }
// For a value that is the same in every lane: it then lives in a scalar register.
DEVICE u32 uniform(u32 value) { return __builtin_amdgcn_readfirstlane(value); }
DEVICE u32 lowest_bit(u32 mask) { return __builtin_ctz(mask); }
DEVICE u32 count_bits(u32 mask) { return __builtin_popcount(mask); }
DEVICE u32 count_lower_lanes(u32 mask) { return __builtin_amdgcn_mbcnt_lo(mask, 0); }

DEVICE float dot2(u32 a, u32 b, float sum) {
    return __builtin_amdgcn_fdot2(bits_as<Half2>(a), bits_as<Half2>(b), sum, false);
}
// With KEEP, `sum` survives in its register: the saturating form has a separate destination, and saves a move.
template <bool KEEP = false>
DEVICE int dot4(u32 a, u32 b, int sum) {
#ifdef __GFX10__
    return __builtin_amdgcn_sdot4(a, b, sum, KEEP);
#else
    return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#endif
}

DEVICE u32 and_or(u32 value, u32 mask, u32 set) { return (value & mask) | set; }
// Byte i of the result is byte (digit i of DIGITS) of high:low.
template <u32 DIGITS>
DEVICE u32 pick_bytes(u32 low, u32 high) {
    constexpr u32 BYTES = (DIGITS & 0xf) | (DIGITS & 0xf0) << 4 | (DIGITS & 0xf00) << 8 | (DIGITS & 0xf000) << 12;
    return __builtin_amdgcn_perm(high, low, BYTES);
}
// Byte i of the result is byte (byte i of `indices`, at most 7) of high:low.
DEVICE u32 look_up_bytes(u32 low, u32 high, u32 indices) { return __builtin_amdgcn_perm(high, low, indices); }
// Each half of the pair moves down a bit, and keeps its top one.
DEVICE u32 halve_signed_pair(u32 pair) { return bits_as<u32>(bits_as<Native<short, 2>>(pair) >> 1); }
// Both take each word as two unsigned halves. A difference stops at zero.
DEVICE u32 larger_halves(u32 a, u32 b) {
    return bits_as<u32>(__builtin_elementwise_max(bits_as<Native<u16, 2>>(a), bits_as<Native<u16, 2>>(b)));
}
DEVICE u32 subtract_halves(u32 a, u32 b) {
    return bits_as<u32>(__builtin_elementwise_sub_sat(bits_as<Native<u16, 2>>(a), bits_as<Native<u16, 2>>(b)));
}
DEVICE u32 add_fp16(u32 a, u32 b) { return bits_as<u32>(bits_as<Half2>(a) + bits_as<Half2>(b)); }
DEVICE u32 multiply_fp16(u32 a, u32 b) { return bits_as<u32>(bits_as<Half2>(a) * bits_as<Half2>(b)); }
// It rounds once, and keeps subnormals.
DEVICE u32 multiply_add_fp16(u32 a, u32 b, u32 c) {
    return bits_as<u32>(__builtin_elementwise_fma(bits_as<Half2>(a), bits_as<Half2>(b), bits_as<Half2>(c)));
}
DEVICE u32 repeat_fp16(u32 pair, int half) { return bits_as<u32>(Half2(bits_as<Half2>(pair)[half])); }
DEVICE float from_fp16(u32 pair, int half) { return bits_as<Half2>(pair)[half]; }
DEVICE u32 to_fp16(float low, float high) { return bits_as<u32>(Half2{_Float16(low), _Float16(high)}); }
// Cheaper, for values that fp16 holds exactly.
DEVICE u32 to_fp16_exact(float low, float high) { return bits_as<u32>(__builtin_amdgcn_cvt_pkrtz(low, high)); }
DEVICE u32 to_bf16(float low, float high) { return bits_as<u32>(Native<__bf16, 2>{__bf16(low), __bf16(high)}); }

DEVICE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float magnitude(float value) { return __builtin_fabsf(value); }
DEVICE float larger_number(float a, float b) { return __builtin_fmaxf(a, b); }
DEVICE float power_of_two(float exponent) { return __builtin_amdgcn_exp2f(exponent); }
DEVICE float reciprocal(float value) { return __builtin_amdgcn_rcpf(value); }

DEVICE u64 atomic_read(u64* from) { return __hip_atomic_load(from, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }
// Returns what was there.
DEVICE u64 compare_and_swap(u64* at, u64 expected, u64 desired) {
    __hip_atomic_compare_exchange_strong(at, &expected, desired, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                         __HIP_MEMORY_SCOPE_AGENT);
    return expected;
}
DEVICE void atomic_max(u32* at, u32 value) {
    __hip_atomic_fetch_max(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
DEVICE void atomic_or(u32* at, u32 value) {
    __hip_atomic_fetch_or(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
// Returns what was there.
DEVICE u32 atomic_add(u32* at, u32 value) {
    return __hip_atomic_fetch_add(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
// Around an atomic that hands stores to another workgroup. gfx1030's L0 and L1 caches are not coherent.
DEVICE void release_to_device() { __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent"); }
DEVICE void acquire_from_device() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent"); }

#else

DEVICE u32 thread_id() { return threadIdx.x; }
DEVICE u32 group_x() { return blockIdx.x; }
DEVICE u32 group_y() { return blockIdx.y; }
DEVICE u32 group_z() { return blockIdx.z; }
DEVICE u32 wave_id() { return __shfl_sync(~0u, threadIdx.x / WAVE, 0); }

template <int BYTES> struct Access;
template <> struct Access<1> { using Type = u8; };
template <> struct Access<2> { using Type = u16; };
template <> struct Access<4> { using Type = u32; };
template <> struct Access<8> { using Type = uint2; };
template <> struct Access<16> { using Type = uint4; };
template <class T, int N>
DEVICE Vec<T, N> load(const void* from) {
    return bits_as<Vec<T, N>>(*static_cast<const typename Access<sizeof(T) * N>::Type*>(from));
}
template <class T, int N>
DEVICE void store(void* to, Vec<T, N> value) {
    using Type = typename Access<sizeof(T) * N>::Type;
    *static_cast<Type*>(to) = bits_as<Type>(value);
}

DEVICE void barrier() { __syncthreads(); }
DEVICE void wave_barrier() { __syncwarp(); }
// A profiler event does nothing, but the assembler schedules nothing across it.
DEVICE void keep_order() { asm volatile("pmevent 0;" ::: "memory"); }
template <class T>
DEVICE void settle(T&) {}
DEVICE u32 lane_offset(u32 offset) { return offset; }
DEVICE const u8* address(const u8* base, u32 offset, int further) { return base + offset + further; }

template <int MASK>
DEVICE u32 lane_xor(u32 value) { return __shfl_xor_sync(~0u, value, MASK); }
DEVICE u32 largest_of_wave(u32 value) { return __reduce_max_sync(~0u, value); }
DEVICE u32 wave_vote(bool vote) { return __ballot_sync(~0u, vote); }
DEVICE u32 read_lane(u32 value, u32 lane) { return __shfl_sync(~0u, value, lane); }
DEVICE u32 uniform(u32 value) { return value; }
DEVICE u32 lowest_bit(u32 mask) { return __ffs(mask) - 1; }
DEVICE u32 count_bits(u32 mask) { return __popc(mask); }
DEVICE u32 count_lower_lanes(u32 mask) { return __popc(mask & ((1u << threadIdx.x % WAVE) - 1)); }

DEVICE float from_fp16(u32 pair, int half) {
    float value;
    if (half) asm("{.reg .f16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, h;}" : "=f"(value) : "r"(pair));
    else asm("{.reg .f16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, l;}" : "=f"(value) : "r"(pair));
    return value;
}
DEVICE float dot2(u32 a, u32 b, float sum) {
    return fmaf(from_fp16(a, 1), from_fp16(b, 1), fmaf(from_fp16(a, 0), from_fp16(b, 0), sum));
}
template <bool KEEP = false>
DEVICE int dot4(u32 a, u32 b, int sum) { return __dp4a(int(a), int(b), sum); }

DEVICE u32 and_or(u32 value, u32 mask, u32 set) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(set));
    return value;
}
template <u32 DIGITS>
DEVICE u32 pick_bytes(u32 low, u32 high) { return __byte_perm(low, high, DIGITS); }
DEVICE u32 look_up_bytes(u32 low, u32 high, u32 indices) {
    return __byte_perm(low, high, __byte_perm(indices | indices >> 4, 0, 0x20));
}
DEVICE u32 halve_signed_pair(u32 pair) { return (pair >> 1 & 0x7fff7fff) | (pair & 0x80008000); }
DEVICE u32 larger_halves(u32 a, u32 b) { return __vmaxu2(a, b); }
DEVICE u32 subtract_halves(u32 a, u32 b) { return __vmaxu2(a, b) - b; }
DEVICE u32 add_fp16(u32 a, u32 b) {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
DEVICE u32 multiply_fp16(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
DEVICE u32 multiply_add_fp16(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}
DEVICE u32 repeat_fp16(u32 pair, int half) {
    if (half) asm("{.reg .f16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h};}" : "+r"(pair));
    else asm("{.reg .f16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l};}" : "+r"(pair));
    return pair;
}
DEVICE u32 to_fp16(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
DEVICE u32 to_fp16_exact(float low, float high) { return to_fp16(low, high); }
DEVICE u32 to_bf16(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE float magnitude(float value) { return fabsf(value); }
DEVICE float larger_number(float a, float b) { return fmaxf(a, b); }
DEVICE float power_of_two(float exponent) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
    return exponent;
}
DEVICE float reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

DEVICE u64 atomic_read(u64* from) {
    u64 value;
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(__cvta_generic_to_global(from)));
    return value;
}
DEVICE u64 compare_and_swap(u64* at, u64 expected, u64 desired) { return atomicCAS(at, expected, desired); }
DEVICE void atomic_max(u32* at, u32 value) { atomicMax(at, value); }
DEVICE void atomic_or(u32* at, u32 value) { atomicOr(at, value); }
DEVICE u32 atomic_add(u32* at, u32 value) { return atomicAdd(at, value); }
#if __CUDA_ARCH__ >= 900
DEVICE void release_to_device() { asm volatile("fence.release.gpu;" ::: "memory"); }
DEVICE void acquire_from_device() { asm volatile("fence.acquire.gpu;" ::: "memory"); }
#else
DEVICE void release_to_device() { __threadfence(); }
DEVICE void acquire_from_device() { __threadfence(); }
#endif

#endif
