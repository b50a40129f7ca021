// The planner turns the tensors of a draw into jobs for the kernels. It knows nothing of Python or
// torch: the shortcut describes tensors to it through DLPack, and _engine/plan.py through tuples.
#pragma once

#include <string.h>

#include "few.h"
#include "layout.h"
#include "traits.h"

namespace fastnoise {

// A tensor that is not empty, and its place in the stream.
struct Window {
  Layout out;
  u64 start;  // The first element's position, counted from the key's offset.
  u64 row;    // With a table of keys, the first element's.
  // How far a step along each dimension moves in the stream, and in the table of keys. Null stands
  // for row-major order, and with `by_row` for a key for each index of dimension 0.
  const i64 *position_strides, *key_strides;
  const Layout* operands[kMostOperands];  // Null where the argument is a number.
};

// The work of one kernel: a view, or else (if view.ndim is 0) contiguous spans. A job that has an
// input has only one span, and the input's address is in view.operands[0].
struct Job {
  u32 op;
  Dtype dtype;
  View view;
  const Span* spans;
  size_t span_count;
  u64 count;  // Of all its elements.
  u64 row;    // The index of its first key.
  const Window* window;  // The first that it writes to.
};

// Why there is no plan. _engine/plan.py relies on kOperandIsOverwritten being 1.
enum Reason { kPlanned, kOperandIsOverwritten, kOperandDoesNotFit, kElementsShareMemory };

struct Options {
  u32 op;
  bool by_row;  // There is a table with several keys.
  u64 small;    // On a GPU, a lone span of fewer elements goes as a view. Its kernel starts sooner.
  u64 most_in_view = kMaxViewElements;
};

class Plan {
 public:
  Few<Job> jobs;  // To be run in this order.

  Reason make(const Options& options, const Window* windows, size_t count) {
    options_ = options, traits_ = &kTraits[options.op];
    const Window* const end = windows + count;
    // Tensors that share memory are filled one after another, as separate calls would fill them.
    const bool in_turn = sort_extents(windows, end);
    for (const Window* window = windows; window < end; ++window) {
      if (const Reason reason = check_operands(*window, count == 1)) return reason;
    }
    spans_.reserve(count);
    for (const Window* window = windows; window < end; ++window) {
      if (is_span(*window)) add_spans(window, in_turn || traits_->inputs ? window + 1 : end);
      else if (!add_views(*window)) return kElementsShareMemory;
    }
    return kPlanned;
  }

  // Turns the jobs to tensors that have the same layouts, and lie this many bytes further on.
  void move_by(u64 bytes) {
    for (Job& job : jobs) job.view.address += bytes;
    for (Span& span : spans_) span.address += bytes;
  }

 private:
  // The addresses that a tensor lies between. Once sorted, `end` is the greatest so far.
  struct Extent {
    u64 start, end;
  };

  // Returns whether any two overlap.
  bool sort_extents(const Window* window, const Window* end) {
    extents_.reserve(size_t(end - window));
    for (; window < end; ++window) extents_.add() = {window->out.address, window->out.end()};
    if (extents_.size() < 2) return false;
    std::sort(extents_.begin(), extents_.end(), [](auto& a, auto& b) { return a.start < b.start; });
    bool overlap = false;
    for (size_t i = 1; i < extents_.size(); ++i) {
      overlap |= extents_[i].start < extents_[i - 1].end;
      extents_[i].end = std::max(extents_[i].end, extents_[i - 1].end);
    }
    return overlap;
  }

  bool is_written(const Layout& tensor) const {
    const auto starts_before = [&](const Extent& extent) { return extent.start < tensor.end(); };
    const Extent* after = std::partition_point(extents_.begin(), extents_.end(), starts_before);
    return after != extents_.begin() && after[-1].end > tensor.address;
  }

  Reason check_operands(const Window& window, bool is_only_window) const {
    const Layout& out = window.out;
    for (int k = 0; k < traits_->operand_count(); ++k) {
      const Layout* operand = window.operands[k];
      if (!operand && !traits_->inputs) continue;
      if (!operand || operand->type != traits_->operand_type(kernel_dtype(window), k) ||
          operand->device != out.device || !operand->broadcasts_to(out)) {
        return kOperandDoesNotFit;
      }
      // A kernel reads an input's element just before it writes, so the input may be the output.
      const bool in_place = traits_->inputs && is_only_window && operand->address == out.address &&
                            operand->lies_like(out);
      if (!in_place && is_written(*operand)) return kOperandIsOverwritten;
    }
    return kPlanned;
  }

  bool is_span(const Window& window) const {
    const Layout &out = window.out, *first = window.operands[0];
    if (!traits_->dense || !out.contiguous || options_.by_row || window.key_strides) return false;
    if (!traits_->inputs) return !first && !window.operands[1];
    return first->lies_like(out) && (first->address - out.address) % 16 == 0;  // See Draw.
  }

  // One job for all the spans before `end` that have the dtype and the device of the first.
  void add_spans(const Window* first, const Window* end) {
    const auto is_alike = [first](const Window* other) {
      return other->out.type == first->out.type && other->out.device == first->out.device;
    };
    for (const Window* earlier : gathered_) {
      if (is_alike(earlier)) return;
    }
    if (end > first + 1) gathered_.add() = first;
    const Span* const spans = spans_.end();
    u64 count = 0;
    for (const Window* window = first; window < end; ++window) {
      if (window != first && !(is_alike(window) && is_span(*window))) continue;
      spans_.add() = {window->out.address, window->start, window->out.positions()};
      count += window->out.positions();
    }
    const size_t span_count = size_t(spans_.end() - spans);
    if (span_count == 1 && first->out.device != kCpu && count < options_.small) {
      add_views(*first);
      return;
    }
    Job& job = add_job(*first, {}, count);
    job.view.ndim = job.view.run = 0, job.spans = spans, job.span_count = span_count;
  }

  // False if the window's elements share memory.
  bool add_views(const Window& window) {
    const Layout& out = window.out;
    const u64 parts = out.parts();
    Dim dims[kMostDims];
    int count = 0;
    if (parts == 2) dims[count++] = {2, {1, 1}};
    u64 row_major = 1;
    for (int d = out.ndim; d--; row_major *= u64(out.sizes[d])) {
      if (out.sizes[d] == 1) continue;
      u64 key = options_.by_row && d == 0, position = key ? 0 : row_major;
      if (window.key_strides) key = window.key_strides[d], position = window.position_strides[d];
      Dim& dim = dims[count++];
      dim = {u64(out.sizes[d]), {out.strides[d] * parts, position * parts, key}};
      for (int k = 0; k < traits_->operand_count(); ++k) {
        const Layout* operand = window.operands[k];
        if (operand) dim.steps.operands[k] = operand->stride_in(out, d);
      }
    }
    sort_by_stride(dims, count);
    if (shares_memory(dims, count)) return false;
    add_part(window, {}, dims, count);
    return true;
  }

  // Joins dimensions that continue one another and drops those of size 1. Returns how many remain.
  static int merge(Dim* dims, int count) {
    int kept = 0;
    for (const Dim* dim = dims; dim < dims + count; ++dim) {
      if (dim->size == 1) continue;
      Steps next{};
      if (kept) advance(next, dims[kept - 1].steps, dims[kept - 1].size);
      if (kept && !memcmp(&next, &dim->steps, sizeof next)) dims[kept - 1].size *= dim->size;
      else dims[kept++] = *dim;
    }
    return kept;
  }

  // Adds the part of a window that starts at `at`, halved until the kernels can take each piece.
  void add_part(const Window& window, Steps at, Dim* dims, int count) {
    count = merge(dims, count);
    const auto is_run = [](const Dim& dim) { return dim.steps.position == 1 && !dim.steps.key; };
    const int run = int(std::find_if(dims, dims + count, is_run) - dims);
    const int ndim = std::max(count, run + 1);
    if (run == count) dims[run] = {1, {0, 1}};
    u64 elements = 1;
    for (int d = 0; d < count; ++d) elements *= dims[d].size;
    if (ndim <= kMaxDims && elements <= options_.most_in_view) {
      View& view = add_job(window, at, elements).view;
      view.ndim = ndim, view.run = run;
      std::copy(dims, dims + ndim, view.dims);
      return;
    }
    const auto shorter = [](const Dim& a, const Dim& b) { return a.size < b.size; };
    Dim& halved = *(ndim > kMaxDims ? std::min_element(dims, dims + count, shorter)
                                    : std::max_element(dims, dims + count, shorter));
    const u64 half = halved.size / 2;
    std::vector<Dim> first(dims, dims + count + 1);
    first[size_t(&halved - dims)].size = half;
    add_part(window, at, first.data(), count);
    advance(at, halved.steps, half);
    halved.size -= half;
    add_part(window, at, dims, count);
  }

  Job& add_job(const Window& window, const Steps& at, u64 count) {
    Job& job = jobs.add();
    job.op = options_.op, job.dtype = kernel_dtype(window), job.window = &window;
    job.count = count, job.row = options_.by_row ? window.row + at.key : 0;
    job.view.address = window.out.address + at.out * element_bytes(job.dtype);
    job.view.start = window.start + at.position;
    for (int k = 0; k < kMostOperands; ++k) {
      const Layout* operand = window.operands[k];
      job.view.operands[k] = operand ? operand->address + at.operands[k] * operand->item_bytes : 0;
    }
    return job;
  }

  Dtype kernel_dtype(const Window& window) const {
    return traits_->kernel_dtype(window.out.dtype());
  }

  Options options_;
  const Traits* traits_;
  Few<Extent> extents_;
  Few<Span> spans_;
  Few<const Window*, 2> gathered_;  // The first of each set of spans that share a job.
};

}  // namespace fastnoise
