// Gives every expert that a call uses a row of the pool, and writes the call's list again with rows for experts:
// once for w13 and once for w2. The list is the pairs' ids at decode, which a Router can choose here, or else the GEMM's tiles.
//
// A miss is copied once, into a victim's slot or, if it is not to be kept or finds no victim, into its row of a staging
// buffer. So it always gets a row, and NO_EXPERT in `placed` means only what it meant in the list.
//
// Planning and copying are one launch. Every workgroup works out the same plan from the same tables and copies its
// share, and the tables change only once all have read them. No workgroup waits for another.
// Grid: (rows.workgroups), and with a Router one more, which records the routing.
#pragma once

#include "core/arrival.h"
#include "moe/cache_rows.h"
#include "moe/router.h"

struct alignas(16) CacheSlot {
    Usage usage;  // Its expert's again, so that the search for victims is one trip to memory.
    u32 owner;    // That expert's entry. No slot is ever empty.
};

struct CacheTables {
    CacheEntry* entries;
    CacheSlot* slots;
    u32* clock;  // Counts the calls that keep their misses.
    CacheCounts* counts;
    u32 slot_count, layers;
    u32 first;    // The layer's part of `entries` starts here.
    u32 staging;  // The row of its expert 0.

    // The replacement policy: the stalest slots, whose experts are least used, are the victims. It is under 2^24, and
    // 0 for a slot that must stay.
    // What a later layer used in the last step is kept. Else a step that needs more than all the slots would evict each
    // expert just before its next use, and never hit.
    DEVICE u32 staleness(Usage usage, u32 now) const {
        u32 if_older = (0x7fffffff - bits_as<u32>(usage.count_at(now, layers))) >> 7;
        settle(if_older);  // Else the count is loaded in a branch, on a trip of its own.
        return now - usage.last < layers ? 0 : if_older;
    }
};

enum Fetch : u32 {
    KEEP,   // Misses replace victims.
    STAGE,  // They go to the staging buffer, and the cache stays as it is.
    STAGED  // CacheStream has put them there.
};

// `Router` may be Absent.
template <class Router>
struct CacheFetch {
    static constexpr int THREADS = CacheRows::THREADS, WAVES = THREADS / WAVE, RESIDENT = 1;
    static constexpr bool ROUTES = !SAME<Router, Absent>;
    static constexpr int MOST_EXPERTS = WAVE * WAVE, OWN = MOST_EXPERTS / THREADS, MOST_ROUTED_PAIRS = 2048;

    CacheRows rows;
    CacheTables cache;
    Routing routing;
    Router router;
    const RowTile* tiles;  // Or null.
    u32* placed;
    u32* placed_w2;
    u32* arrivals;
    u32 count;  // Of the tokens with a Router, else of the list's entries.
    u32 fetch;

    struct Lds {
        Vec<u32, 4> offers[THREADS / 4];
        u32 is_used[MOST_EXPERTS + 1];  // The last stands for every expert of another layer.
        u32 row_of[MOST_EXPERTS];
        u32 hit_bits[WAVE], miss_bits[WAVE];
        u32 missed[MOST_EXPERTS];  // In the order of their ids.
        u32 routed[ROUTES ? MOST_ROUTED_PAIRS : 1];
    };

    // A thread's offer of a slot. `expert` is the miss that takes it, or NO_EXPERT.
    struct Victim {
        u32 slot, owner, expert;
    };

    static DEVICE u32 own_expert(int i) { return i * THREADS + thread_id(); }
    static DEVICE u32 bits_in_wave(u32 bits) { return uniform(u32(sum_of_lanes<1, 16>(float(count_bits(bits))))); }

    DEVICE u32 listed(u32 entry) const {
        if (!tiles) return routing.expert_of(entry);
        const RowTile tile = tiles[entry];
        return tile.rows ? tile.expert : NO_EXPERT;
    }

    DEVICE void mark_used(Lds& lds) const {
        if constexpr (ROUTES) {
            NO_UNROLL for (u32 token = wave_id(); token < count; token += WAVES) {
                auto scores = router.token(token);
                const bool padded = router.is_padding(token);
                const u32 id = router.choose(scores, Router::TOP_K);
                u32 found[1] = {padded || lane_id() >= Router::TOP_K ? NO_EXPERT : id};
                routing.make_local(found);
                if (lane_id() < Router::TOP_K) lds.routed[token * Router::TOP_K + lane_id()] = found[0];
                if (found[0] != NO_EXPERT) lds.is_used[found[0]] = 1;
            }
        } else {
            NO_UNROLL for (u32 entry = thread_id(); entry < count; entry += THREADS)
                if (const u32 expert = listed(entry); expert != NO_EXPERT) lds.is_used[expert] = 1;
        }
    }

    DEVICE void place(const Lds& lds) const {
        const auto write = [&](u32 entry, u32 expert) {
            const u32 row = expert == NO_EXPERT ? NO_EXPERT : lds.row_of[expert];
            const u32 w2_row = expert == NO_EXPERT ? NO_EXPERT : rows.row_in_w2(row);
            if (!ROUTES && tiles) {
                const RowTile tile = tiles[entry];
                store(placed + 4 * entry, Vec<u32, 4>{row, tile.first, tile.rows});
                store(placed_w2 + 4 * entry, Vec<u32, 4>{w2_row, tile.first, tile.rows});
            } else {
                placed[entry] = row, placed_w2[entry] = w2_row;
            }
        };
        if constexpr (ROUTES) {
            NO_UNROLL for (u32 pair = thread_id(); pair < count * Router::TOP_K; pair += THREADS)
                write(pair, lds.routed[pair]);
        } else {
            NO_UNROLL for (u32 entry = thread_id(); entry < count; entry += THREADS) write(entry, listed(entry));
        }
    }

    // Each thread offers the stalest of every THREADS-th slot, and the stalest offers are taken.
    DEVICE Victim choose_victim(Lds& lds, u32 misses, u32 now) const {
        constexpr int AHEAD = 8;  // Loads in flight.
        Victim victim{.slot = 0, .owner = 0, .expert = NO_EXPERT};
        u32 stalest = 0;
        NO_UNROLL for (u32 base = thread_id(); base < cache.slot_count; base += AHEAD * THREADS) {
            CacheSlot found[AHEAD];
            UNROLL for (int i = 0; i < AHEAD; ++i)
                found[i] = cache.slots[smaller(base + i * THREADS, cache.slot_count - 1)];
            UNROLL for (int i = 0; i < AHEAD; ++i) {
                const u32 slot = base + i * THREADS, staleness = cache.staleness(found[i].usage, now);
                const bool is_used = lds.is_used[smaller<u32>(found[i].owner - cache.first, MOST_EXPERTS)];
                if (slot < cache.slot_count && !is_used && staleness > stalest)
                    stalest = staleness, victim.slot = slot, victim.owner = found[i].owner;
            }
        }
        const u32 offer = stalest * THREADS + (THREADS - 1 - thread_id());  // No two are equal.
        lds.offers[thread_id() / 4][thread_id() % 4] = offer;
        barrier();
        if (stalest) {
            u32 rank = 0;
            NO_UNROLL for (int i = 0; i < THREADS / 4; i += 8)
                UNROLL for (int j = 0; j < 8; ++j) {
                    const auto others = load<u32, 4>(&lds.offers[i + j]);
                    UNROLL for (int k = 0; k < 4; ++k) rank += others[k] > offer;
                }
            if (rank < misses) victim.expert = lds.missed[rank];
        }
        return victim;
    }

    // One workgroup's work. If a slot changes hands, all the others have read the tables by now.
    DEVICE void commit(const Lds& lds, const CacheEntry (&entries)[OWN], Victim victim, u32 misses, u32 now) const {
        place(lds);
        if (fetch != KEEP) {
            if (fetch == STAGE && thread_id() == 0) atomic_add(&cache.counts->streamed, misses);
            return;
        }
        if (victim.expert != NO_EXPERT) cache.entries[victim.owner].slot = NO_SLOT;
        UNROLL for (int i = 0; i < OWN; ++i) {
            if (!lds.is_used[own_expert(i)]) continue;
            const u32 entry = cache.first + own_expert(i), row = lds.row_of[own_expert(i)];
            const u32 uses = bits_as<u32>(entries[i].usage.count_at(now, cache.layers) + 1);
            store(cache.entries + entry, Vec<u32, 4>{uses, now, row < cache.slot_count ? row : NO_SLOT});
            if (row < cache.slot_count) store(cache.slots + row, Vec<u32, 4>{uses, now, entry});
        }
        const u32 hits = bits_in_wave(lds.hit_bits[lane_id()]);
        if (thread_id() == 0) {
            *cache.clock = now + 1;
            atomic_add(&cache.counts->hits, hits);
            atomic_add(&cache.counts->misses, misses);
        }
    }

    DEVICE void run() const {
        LDS Lds lds;
        if constexpr (ROUTES)
            if (group_x() == rows.workgroups) {
                NO_UNROLL for (u32 token = wave_id(); token < count; token += WAVES) router.record(token);
                return;
            }

        // Mark the experts in use, while the layer's part of the table is on its way.
        const u32 now = *cache.clock;
        CacheEntry entries[OWN];
        UNROLL for (int i = 0; i < OWN; ++i) {
            entries[i] = cache.entries[cache.first + smaller(own_expert(i), routing.experts - 1)];
            lds.is_used[own_expert(i)] = 0;
        }
        if (thread_id() == 0) lds.is_used[MOST_EXPERTS] = 0;
        barrier();
        mark_used(lds);
        barrier();

        // Tell hits from misses.
        u32 own_misses[OWN];
        UNROLL for (int i = 0; i < OWN; ++i) {
            const bool is_used = lds.is_used[own_expert(i)], is_absent = entries[i].slot == NO_SLOT;
            const u32 own_hits = wave_vote(is_used && !is_absent), word = i * WAVES + wave_id();
            own_misses[i] = wave_vote(is_used && is_absent);
            lds.row_of[own_expert(i)] = is_absent ? cache.staging + own_expert(i) : entries[i].slot;
            if (lane_id() == 0) lds.hit_bits[word] = own_hits, lds.miss_bits[word] = own_misses[i];
        }
        barrier();
        const u32 miss_bits = lds.miss_bits[lane_id()], misses = fetch == STAGED ? 0 : bits_in_wave(miss_bits);

        // List the misses, and find them slots.
        Victim victim{.slot = 0, .owner = 0, .expert = NO_EXPERT};
        bool commits = group_x() == 0;
        if (misses) {
            UNROLL for (int i = 0; i < OWN; ++i) {
                if (!own_misses[i]) continue;
                const u32 before = bits_in_wave(lane_id() < i * WAVES + wave_id() ? miss_bits : 0);
                const u32 rank = before + count_lower_lanes(own_misses[i]);
                if (own_misses[i] >> lane_id() & 1) lds.missed[rank] = own_expert(i);
            }
            if (fetch == KEEP) {
                victim = choose_victim(lds, misses, now);
                if (victim.expert != NO_EXPERT) lds.row_of[victim.expert] = victim.slot;
                commits = last_to_arrive(arrivals, rows.workgroups);
            }
            barrier();
        }
        if (commits) commit(lds, entries, victim, misses, now);

        // Copy.
        u32 chunk = group_x();
        NO_UNROLL for (u32 miss = 0; miss < misses; ++miss) {
            const u32 expert = uniform(lds.missed[miss]);
            chunk = rows.copy(expert, uniform(lds.row_of[expert]), chunk);
        }
    }
};
