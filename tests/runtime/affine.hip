// y[i] = FACTOR * x[i] + offset + bias[i] for i < n, over a grid of any shape whose rows hold `width` workgroups.
// bias may be null. Pointers and ints alternate, so that a wrong argument layout shows.

#ifdef __HIP__
#define KERNEL extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, 64)))
#define THREAD __builtin_amdgcn_workitem_id_x()
#define GROUP(axis) __builtin_amdgcn_workgroup_id_##axis()
#else
#define KERNEL extern "C" __global__ __launch_bounds__(64)
#define THREAD threadIdx.x
#define GROUP(axis) blockIdx.axis
#endif

KERNEL void affine(const int* x, int n, int* y, int offset, const int* bias, int width, int height) {
    const int i = ((GROUP(z) * height + GROUP(y)) * width + GROUP(x)) * 64 + THREAD;
    if (i < n) y[i] = FACTOR * x[i] + offset + (bias ? bias[i] : 0);
}

KERNEL void store_factor(float* y) { y[0] = FACTOR; }
