// Reads the lists of PyTorch's BlockMask into tables of open and full blocks. A block of threads takes each row.
#include "config.cuh"
#include "flashcore/pdl.cuh"
#include "flashcore/operand.cuh"

struct ReadListsParams {
    // Each has the partial blocks and then the full ones. A list that is missing has a width of 0.
    Operand<const int> counts[2], indices[2];
    u8* open;
    u8* full;
    Divisor heads, rows;
    int widths[2];
    u64 columns;
};

extern "C" __global__ void __launch_bounds__(Config::threads) read_lists(const __grid_constant__ ReadListsParams params) {
    pdl_wait();
    u32 sequence = blockIdx.x;
    const int row = params.rows.take(sequence);
    const int head = params.heads.take(sequence);
    u8* open = params.open + blockIdx.x * params.columns;
    u8* full = params.full + blockIdx.x * params.columns;
    for (u32 column = threadIdx.x; column < params.columns; column += Config::threads) {
        open[column] = 0;
        full[column] = 0;
    }
#pragma unroll
    for (int list = 0; list < 2; ++list) {
        const int count = params.widths[list] == 0 ? 0 : min(params.widths[list], *params.counts[list].row(sequence, head, row));
        __syncthreads();
        for (int at = threadIdx.x; at < count; at += Config::threads) {
            const u32 column = *params.indices[list].at(sequence, head, row, at);
            if (column >= params.columns) continue;
            open[column] = 1;
            if (list == 1) full[column] = 1;
        }
    }
}
