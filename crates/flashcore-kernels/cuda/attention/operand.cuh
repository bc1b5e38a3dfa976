// A strided tensor, in the axis order that every kernel sees.
#pragma once
#include "flashcore/common.cuh"

template <class T> struct Operand {
    T* data;
    i64 batch_stride, head_stride, row_stride, column_stride;

    T* row(int batch, int head, int row) const {
        return data + batch * batch_stride + head * head_stride + row * row_stride;
    }
};
