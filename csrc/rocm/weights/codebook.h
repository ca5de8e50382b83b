// Codebooks, which a workgroup copies to LDS before it multiplies. Through the cache, lanes that each want another
// entry would take longer than the weights take to arrive.
//
// A Book has its BYTES and its `words()`. core/plan.py writes it, from the `gguf` package's values.
#pragma once

#include "hardware/common.h"

struct NoCodebook {};

template <class Book>
DEVICE u32* codebook_in_lds() {
    LDS Vec<u32, 4> pieces[Book::BYTES / 16];
    return pieces[0].item;
}

template <class Book, int WORDS>
DEVICE Vec<u32, WORDS> look_up(u32 index) {
    if constexpr (WORDS == 1) return {codebook_in_lds<Book>()[index]};
    else return load<u32, WORDS>(codebook_in_lds<Book>() + index * WORDS);
}

template <int THREADS, class Book>
DEVICE void copy_codebook() {
    if constexpr (!SAME<Book, NoCodebook>) {
        constexpr int PIECES = Book::BYTES / 16, ROUNDS = ceil_div(PIECES, THREADS), AHEAD = smaller(ROUNDS, 8);
        constexpr bool WHOLE = PIECES % (AHEAD * THREADS) == 0;
        NO_UNROLL for (u32 first = 0; first < PIECES; first += AHEAD * THREADS) {
            const auto piece = [&](int i) { return first + i * THREADS + thread_id(); };
            Vec<u32, 4> pieces[AHEAD];
            UNROLL for (int i = 0; i < AHEAD; ++i)
                pieces[i] = load<u32, 4>(Book::words() + 4 * (WHOLE ? piece(i) : smaller<u32>(piece(i), PIECES - 1)));
            UNROLL for (int i = 0; i < AHEAD; ++i)
                if (WHOLE || piece(i) < PIECES) store(codebook_in_lds<Book>() + 4 * piece(i), pieces[i]);
        }
    }
}

template <class Matrix>
concept HasCodebooks = Matrix::HAS_CODEBOOKS;

template <int THREADS, class Matrix>
DEVICE void copy_codebooks_of() {
    if constexpr (HasCodebooks<Matrix>) Matrix::template copy_codebooks<THREADS>();
}

// A workgroup's THREADS threads call this together, before any of them multiplies by one of these Layouts.
// It does nothing for those that have no codebooks.
template <int THREADS, class... Matrices>
DEVICE void load_codebooks() {
    (copy_codebooks_of<THREADS, Matrices>(), ...);
    if constexpr ((HasCodebooks<Matrices> || ...)) barrier();
}
