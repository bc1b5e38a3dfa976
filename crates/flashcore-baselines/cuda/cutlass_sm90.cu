// CUTLASS's warp-specialised Hopper GEMM. TILE_N, CLUSTER_M and CLUSTER_N come from the command line.
#include <cuda.h>
#include <cuda_runtime.h>

#include "launch.cuh"

// The driver's functions are left undefined, and come from whichever driver the caller has loaded.
#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL

#include <cutlass/cutlass.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

using cutlass::half_t, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm90, cutlass::layout::RowMajor;
using Tile = cute::Shape<cute::Int<128>, cute::Int<TILE_N>, cute::Int<64>>;
using Cluster = cute::Shape<cute::Int<CLUSTER_M>, cute::Int<CLUSTER_N>, cute::Int<1>>;

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    Sm90, OpClassTensorOp, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, RowMajor, 4,
    float, RowMajor, 4, cutlass::epilogue::TmaWarpSpecializedCooperative>::CollectiveOp;
using Stages = cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(Epilogue::SharedStorage))>;
using Mainloop = cutlass::gemm::collective::CollectiveBuilder<Sm90, OpClassTensorOp, half_t, RowMajor, 8, half_t, RowMajor, 8,
                                                              float, Tile, Cluster, Stages,
                                                              cutlass::gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;
using Gemm = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int>, Mainloop, Epilogue>;

extern "C" __global__ void __launch_bounds__(Gemm::MaxThreadsPerBlock, 1) __cluster_dims__(CLUSTER_M, CLUSTER_N)
    gemm(const __grid_constant__ Gemm::Params params) {
    extern __shared__ __align__(1024) char shared[];
    Gemm()(params, shared);
}

extern "C" bool prepare(const Request& request, Launch& launch) {
    const auto [a, b, c, m, n, k, multiprocessors, swizzle, along_m, every_sm] = request;
    Gemm::Arguments arguments{};
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    arguments.problem_shape = {m, n, k};
    arguments.mainloop.ptr_A = static_cast<half_t*>(a), cute::get<0>(arguments.mainloop.dA) = k;
    arguments.mainloop.ptr_B = static_cast<half_t*>(b), cute::get<1>(arguments.mainloop.dB) = n;
    arguments.epilogue.ptr_D = static_cast<float*>(c), cute::get<0>(arguments.epilogue.dD) = n;
    arguments.hw_info.sm_count = std::max(multiprocessors, CLUSTER_M * CLUSTER_N);
    if (every_sm) arguments.hw_info.max_active_clusters = arguments.hw_info.sm_count / (CLUSTER_M * CLUSTER_N);
    using Order = decltype(arguments.scheduler.raster_order);
    arguments.scheduler.raster_order = along_m ? Order::AlongM : Order::AlongN;
    arguments.scheduler.max_swizzle_size = swizzle;
    if (!Gemm::can_implement(arguments) || Gemm::get_workspace_size(arguments) > 0) return false;
    const auto params = Gemm::to_underlying_arguments(arguments, nullptr);
    launch.set(params, Gemm::get_grid_shape(params), Gemm::MaxThreadsPerBlock, Gemm::SharedStorageSize);
    return true;
}
