// CUTLASS's multistage Ampere GEMM.
#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm.h>

#include "launch.cuh"

using cutlass::half_t, cutlass::gemm::GemmShape, cutlass::layout::RowMajor;
using Tile = GemmShape<128, 128, 32>;
using Swizzle = cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<8>;
using Gemm = cutlass::gemm::device::Gemm<half_t, RowMajor, half_t, RowMajor, float, RowMajor, float, cutlass::arch::OpClassTensorOp,
                                         cutlass::arch::Sm80, Tile, GemmShape<64, 64, 32>, GemmShape<16, 8, 16>,
                                         cutlass::epilogue::thread::LinearCombination<float, 4, float, float>, Swizzle, 4>::GemmKernel;

extern "C" __global__ void __launch_bounds__(Gemm::kThreadCount) gemm(const Gemm::Params params) {
    extern __shared__ __align__(128) char shared[];
    Gemm()(params, *reinterpret_cast<Gemm::SharedStorage*>(shared));
}

extern "C" bool prepare(const Request& request, Launch& launch) {
    const cutlass::gemm::GemmCoord size(request.m, request.n, request.k);
    const cutlass::TensorRef<half_t, RowMajor> a(static_cast<half_t*>(request.a), request.k), b(static_cast<half_t*>(request.b), request.n);
    const cutlass::TensorRef<float, RowMajor> c(static_cast<float*>(request.c), request.n);
    if (Gemm::can_implement(size, a, b, c, c) != cutlass::Status::kSuccess) return false;
    const auto tiles = Swizzle::get_tiled_shape(size, {Tile::kM, Tile::kN, Tile::kK}, 1);
    launch.set(Gemm::Params(size, tiles, a, b, c, c, {1.0f, 0.0f}), Swizzle::get_grid_shape(tiles), Gemm::kThreadCount,
               sizeof(Gemm::SharedStorage));
    return true;
}
