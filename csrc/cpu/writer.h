// A CPU kernel for one operation and dtype. It takes a piece of a job (see Pieces in cpu.h), and
// chooses the order in which values are made (value_buffer.h) and results are stored (results.h).
// A sum takes only `run`'s order, since its values and its rounding words must stay side by side.
#pragma once

#include "results.h"

namespace fastnoise {
namespace {

template <class Isa, class Op, Dtype dtype>
class Writer {
  using Real = typename TypesOf<Op, dtype>::Real;
  using Stored = typename TypesOf<Op, dtype>::Stored;
  using Input = typename TypesOf<Op, dtype>::Input;
  using Value = ValueOf<Op, dtype>;

 public:
  explicit Writer(const Draw& draw)
      : draw_(with_stored_scale<Op, Real>(draw)), values_(draw_), results_(draw_) {}

  // Writes `count` elements at consecutive positions. `at` locates the first, and `step` leads to
  // the next. `read_ahead` is as in Pieces.
  void run(const View& view, Steps at, const Steps& step, u64 count, u64 read_ahead) {
    values_.use_key(at.key);
    while (count) {
      const u64 position = position_of(view, at), out = view.address + at.out * sizeof(Stored);
      u64 n = 0;
      if constexpr (Op::kIsNormal && !Op::kSums) {
        const bool is_plain = step.out == 1 && !view.operands[0] && !view.operands[1];
        if (is_plain && !read_ahead) n = values_.write_directly(position, count, out);
      }
      if (!n) {
        if (!values_.holds(position)) {
          const u64 in = view.operands[0] + at.operands[0] * sizeof(Input);
          values_.generate(position, read_ahead ? read_ahead - at.position : count,
                           step.out == 1 && count >= kBatch ? out : 0,
                           step.operands[0] == 1 && count >= kBatch ? in : 0);
        }
        n = least(count, values_.held_from(position));
        if constexpr (Op::kSums) results_.rounding_words = values_.words_at(position);
        results_.write(values_.at(position), int(n), view, at, step);
      }
      advance(at, step, n);
      count -= n;
    }
  }

  // Writes up to `rows` short runs, each `down` from the last, and returns how many it wrote.
  // Starting a run costs as much as several elements. So if the buffer already holds the values of
  // many runs, it writes the first element of all of them, then the second, and so on.
  u64 short_runs(const Pieces& pieces, Steps at, const Steps& down, u64 rows) {
    const u64 width = pieces.run.size, position = position_of(pieces.view, at);
    const u64 held = values_.holds(position) ? values_.held_from(position) : 0;
    if (Op::kSums || rows < 2 * width || down.key || at.key != values_.key_index() ||
        down.position < width || held < 2 * width * down.position) {
      run(pieces.view, at, pieces.run.steps, width, pieces.read_ahead);
      return 1;
    }
    rows = least(rows, (held - width) / down.position + 1);
    alignas(64) Value column[kBatch];
    for (u64 j = 0; j < width; ++j, advance(at, pieces.run.steps, 1)) {
      gather(column, reinterpret_cast<u64>(values_.at(position + j)), down.position, int(rows));
      results_.write(column, int(rows), pieces.view, at, down);
    }
    return rows;
  }

  // Writes `width` runs of `count` elements, which lie side by side in memory. They go through a
  // buffer, because a run's elements are often a power of two apart, and would then evict each
  // other from the cache.
  void tile(const Pieces& pieces, Steps at, u64 width, u64 count) {
    if constexpr ((Op::kInputs && Op::kWords == 1) || (Op::kIsNormal && !Op::kSums)) {
      const u64 *across = pieces.across.steps.operands, *along = pieces.run.steps.operands;
      const bool operands_lie_across =
          Op::kInputs ? across[0] == 1 : (across[0] | across[1]) == 1 && (along[0] | along[1]) > 1;
      if (operands_lie_across) return tile_by_rows(pieces, at, width, count);
    }
    alignas(64) Stored buffer[kTileLength][kTileWidth];
    View view = pieces.view;
    Steps step = pieces.run.steps;
    char* const out = reinterpret_cast<char*>(view.address) + at.out * sizeof(Stored);
    const u64 pitch = step.out * sizeof(Stored), bytes = width * sizeof(Stored);
    const auto copy = [&](void* to, u64 to_pitch, const void* from, u64 from_pitch) {
      const auto rows = [&](size_t size) {
        for (u64 i = 0; i < count; ++i) {
          memcpy(static_cast<char*>(to) + i * to_pitch,
                 static_cast<const char*>(from) + i * from_pitch, size);
        }
      };
      if (width < kTileWidth) rows(bytes);
      else rows(sizeof *buffer);  // With a constant size, the compiler inlines the memcpy.
    };
    if (Op::kReadsOutput) copy(buffer, sizeof *buffer, out, pitch);
    view.address = reinterpret_cast<u64>(buffer);
    at.out = 0;
    step.out = kTileWidth;
    for (u64 j = 0; j < width; ++j, advance(at, pieces.across.steps, 1)) {
      run(view, at, step, count, 0);
    }
    copy(out, pitch, buffer, sizeof *buffer);
  }

 private:
  u64 position_of(const View& view, const Steps& at) const {
    return values_.offset() + view.start + at.position;
  }

  // Does tile_by_rows' job for a tile of full width, with a lane of Philox for each run (across.h).
  // It declines unless the runs share a key and counter word 1, and start alike within a block.
  bool tile_by_lanes(const Pieces& pieces, const Steps& at, u64 count) {
    const Steps along = pieces.run.steps, across = pieces.across.steps;
    values_.use_key(at.key);
    const u64 first = position_of(pieces.view, at);
    const u64 last = first + (kTileWidth - 1) * across.position + count - 1;
    if (across.key || across.position % 4 || (first ^ last) >> 34) return false;
    u64 out = pieces.view.address + at.out * sizeof(Stored);
    u64 in = pieces.view.operands[0] + at.operands[0] * sizeof(Input);
    const u64 out_pitch = along.out * sizeof(Stored), in_pitch = along.operands[0] * sizeof(Input);
    alignas(64) u32 lows[kTileWidth], rows[4][kTileWidth];
    for (u64 j = 0; j < kTileWidth; ++j) lows[j] = u32((first + j * across.position) / 4);
    FASTNOISE_IN_ORDER
    for (u64 i = 0; i < count; ++i, out += out_pitch, in += in_pitch) {
      const u64 word = (first + i) % 4;
      if (!i || !word) {
        values_.words_across(first, lows, rows);
        for (u32& low : lows) ++low;
      }
      constexpr u64 kRowsAhead = 24;
      prefetch_row<Input>(in + kRowsAhead * in_pitch);
      prefetch_row<Stored>(out + kRowsAhead * out_pitch);
      results_.write_with_input(rows[word], kTileWidth, out, in);
    }
    return true;
  }

  // For a tile whose operands, like its output, are contiguous across the runs. Transposing the
  // values alone then makes everything contiguous, so the tile is written row by row.
  void tile_by_rows(const Pieces& pieces, Steps at, u64 width, u64 count) {
    if constexpr (Op::kInputs && Op::kWords == 1) {
      if (width == kTileWidth && tile_by_lanes(pieces, at, count)) return;
    }
    alignas(64) Value transposed[kTileLength][kTileWidth];
    const Steps along = pieces.run.steps, across = pieces.across.steps;
    const u64 out = pieces.view.address + at.out * sizeof(Stored);
    const u64 in = pieces.view.operands[0] + at.operands[0] * sizeof(Input);
    const u64 out_pitch = along.out * sizeof(Stored), in_pitch = along.operands[0] * sizeof(Input);
    for (u64 j = 0, fetched = 0; j < width; ++j) {
      // Each run prefetches its share of the rows.
      for (; fetched * width < (j + 1) * count; ++fetched) {
        if (Op::kInputs) prefetch_row<Input>(in + fetched * in_pitch);
        prefetch_row<Stored>(out + fetched * out_pitch);
      }
      Steps column = at;
      advance(column, across, j);
      values_.use_key(column.key);
      for (u64 i = 0; i < count;) {
        const u64 position = position_of(pieces.view, column) + i;
        values_.generate(position, count - i, 0, 0);
        const u64 n = values_.held_from(position);
        scatter(values_.at(position), reinterpret_cast<u64>(&transposed[i][j]), kTileWidth, int(n));
        i += n;
      }
    }
    // Whole rows have a length that the compiler knows, so their loop needs no set-up.
    if constexpr (Op::kInputs && !Op::kReadsOutput) {
      FASTNOISE_IN_ORDER
      for (u64 i = 0; width == kTileWidth && i < count; ++i) {
        const u64 row = out + i * out_pitch, input = in + i * in_pitch;
        results_.write_with_input(transposed[i], kTileWidth, row, input);
      }
      if (width == kTileWidth) return;
    }
    for (u64 i = 0; i < count; ++i, advance(at, along, 1)) {
      const u64 row = out + i * out_pitch;
      if constexpr (Op::kIsNormal) {
        results_.write_normals(transposed[i], int(width), row, pieces.view, at, across);
      } else {
        results_.write_contiguous(transposed[i], int(width), row, pieces.view, at, across);
      }
    }
  }

  std::conditional_t<Op::kHasTerms, const Draw, const Draw&> draw_;
  ValueBuffer<Isa, Op, dtype> values_;
  Results<Isa, Op, dtype> results_;
};

}  // namespace
}  // namespace fastnoise
