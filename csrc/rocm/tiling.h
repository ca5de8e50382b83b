// How the grouped kernel divides its work. plan/tiles.py chooses the constants.
//
// A workgroup takes up to ROWS rows of one expert, WORKGROUP_COLUMNS columns and all of K, a CHUNK at a time.
// Its waves share the rows and each has its own columns.
#pragma once

#include "encode.h"

#if MATRIX
#include "matrix_builtins.h"
using Tile = MatrixTile;
#else
#include "dot_tile.h"
using Tile = DotTile;
#endif

constexpr int THREADS = WAVES * WAVE;
constexpr int WAVE_COLUMNS = 4 * Tile::COLUMN_LANES;
constexpr int WORKGROUP_COLUMNS = WAVES * WAVE_COLUMNS;
constexpr int BANDS = ROWS / Tile::BAND;
constexpr int STEP = LINE * Tile::K_LANES;  // k of one tile product
constexpr int STEPS = CHUNK / STEP;
constexpr int CHUNKS = DEPTH / CHUNK;
static_assert(ROWS % Tile::BAND == 0 && CHUNK % STEP == 0 && DEPTH % CHUNK == 0);

// Which four columns a lane has is the weight reader's to say.
using Sums = Tile::Sums<float>[BANDS][4];
