// A strided tensor of four axes. A plane is a head in attention, and a stored block in a product.
#pragma once
#include "flashcore/common.cuh"

template <class T> struct Operand {
    T* data;
    i64 batch_stride, plane_stride, row_stride, column_stride;

    T* row(int batch, int plane, int row) const {
        return data + batch * batch_stride + plane * plane_stride + row * row_stride;
    }

    T* at(int batch, int plane, int row, int column) const {
        return this->row(batch, plane, row) + column * column_stride;
    }
};
