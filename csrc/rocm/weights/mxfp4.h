// MXFP4: e2m1 codes, and a power of two for every 32. Packing has made that the high byte of an fp16.
#pragma once

#include "weights/minifloats.h"

struct Mxfp4 : E2m1 {
    static constexpr int SCALE_BYTES = 2;
    static constexpr bool REACHES_FP32_LIMIT = true;

    static DEVICE Terms terms(StoredGroup group, int column) {
        return of_fp16(pick_bytes<0x1404>(group.scales[0], 0), column);
    }
};
